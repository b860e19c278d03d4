"""The Hugging Face Trainer builds its loaders itself. One call to patch() makes them fastloader's.

python examples/hugging_face_trainer.py
"""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import fastloader


def main(folder):
    fastloader.patch()
    sentences = torch.randint(0, 50, (64, 12)).tolist()
    samples = [{"input_ids": tokens, "label": tokens[0] % 2} for tokens in sentences]
    config = BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    arguments = TrainingArguments(
        folder, num_train_epochs=3, dataloader_num_workers=2, save_strategy="no", report_to=[]
    )
    trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=samples)
    trainer.train()
    print(trainer.callback_handler.train_dataloader.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
