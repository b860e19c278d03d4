"""Programs whose loop is a framework's. Its callbacks drive the watcher."""

import tempfile

import torch

from ordinary import other, text
from ordinary.setting import program


@program("Lightning DataModule with validation", needs="lightning")
def lightning_fit(setting):
    import lightning as L

    watcher, epochs = setting.watcher, setting.watcher.epochs()
    batch_size = setting.count(16, 256, 256)

    class Tables(L.LightningDataModule):
        def setup(self, stage):
            self.train_set, self.val_set = other.table_of_features(setting)

        def train_dataloader(self):
            self.loader = setting.DataLoader(self.train_set, batch_size, shuffle=True)
            return self.loader

        def val_dataloader(self):
            return setting.DataLoader(self.val_set, batch_size)

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 2)

        def training_step(self, batch, index):
            watcher.step(batch)  # Its epochs are short enough to be always whole.
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1]))

        def on_train_epoch_end(self):
            watcher.end_epoch()
            self.trainer.should_stop = next(epochs, None) is None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer, tables = L.Trainer(max_epochs=1000, accelerator="cpu", **quiet), Tables()
    next(epochs)
    trainer.fit(Classifier(), tables)
    return tables.loader


@program("Hugging Face Trainer", needs="accelerate datasets transformers")
def hugging_face_trainer(setting):
    import transformers

    watcher, epochs = setting.watcher, setting.watcher.epochs()
    tokenizer = text.load_tokenizer(setting)

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.EmbeddingBag(len(tokenizer), 2)
            self.goes_on = True

        def forward(self, input_ids, attention_mask, labels):
            self.goes_on = watcher.step([input_ids, attention_mask, labels])
            return {"loss": torch.nn.functional.cross_entropy(self.embedding(input_ids), labels)}

    class Epochs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            control.should_epoch_stop = not model.goes_on

        def on_epoch_end(self, args, state, control, **_):
            watcher.end_epoch()
            control.should_training_stop = next(epochs, None) is None

    with tempfile.TemporaryDirectory() as output, setting.patched():
        arguments = transformers.TrainingArguments(
            output,
            num_train_epochs=1000,
            per_device_train_batch_size=setting.count(8, 32, 32),
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            **{f"dataloader_{name}": value for name, value in setting.options.items()},
        )
        trainer = transformers.Trainer(
            Classifier(),
            arguments,
            train_dataset=text.tokenized_dataset(
                setting, tokenizer, setting.count(48, 4096, 100_000)
            ),
            data_collator=transformers.DataCollatorWithPadding(tokenizer),
            callbacks=[Epochs()],
        )
        next(epochs)
        trainer.train()
    return trainer.callback_handler.train_dataloader
