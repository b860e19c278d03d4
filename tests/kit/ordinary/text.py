import numpy as np
import torch
from torch.utils.data import Dataset

from ordinary import data
from ordinary.setting import program


def load_tokenizer(setting):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(data.tokenizer_folder(setting))


def tokenized_dataset(setting, tokenizer, count):
    from datasets import Dataset as ArrowDataset
    from datasets import load_from_disk

    def write(folder):
        table = {"text": data.sentences(setting, count), "label": np.arange(count) % 2}
        ArrowDataset.from_dict(table).map(
            lambda rows: tokenizer(rows["text"], truncation=True),
            batched=True,
            remove_columns=["text"],
        ).save_to_disk(folder)

    return load_from_disk(data.made(setting.folder / f"arrow-{setting.size}-{count}", write))


@program("Hugging Face Arrow dataset, padding collator", needs="datasets transformers")
def arrow_dataset(setting):
    from transformers import DataCollatorWithPadding

    tokenizer = load_tokenizer(setting)
    dataset = tokenized_dataset(setting, tokenizer, setting.count(48, 4096, 100_000))
    dataset.set_format("torch")
    collator = DataCollatorWithPadding(tokenizer=tokenizer)
    batch_size = setting.count(8, 32, 32)
    return setting.train(setting.DataLoader(dataset, batch_size, shuffle=True, collate_fn=collator))


@program("Tokenising in collate_fn", needs="transformers")
def tokenising(setting):
    tokenizer = load_tokenizer(setting)

    def collate_fn(batch):
        texts, labels = zip(*batch, strict=True)
        encoded = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return dict(encoded), torch.tensor(labels)

    texts = data.sentences(setting, setting.count(48, 4096, 200_000))
    dataset = [(text, number % 2) for number, text in enumerate(texts)]
    batch_size = setting.count(8, 32, 32)
    loader = setting.DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate_fn)
    return setting.train(loader)


@program("Streaming Parquet", needs="datasets transformers")
def streaming(setting):
    from datasets import IterableDataset
    from transformers import DataCollatorWithPadding

    tokenizer = load_tokenizer(setting)

    def encode(rows):
        return tokenizer(rows["text"], truncation=True)

    files = data.parquet_files(setting, setting.count(64, 4096, 200_000))
    # As load_dataset("parquet", ..., streaming=True) gives it, but without its call to the Hub.
    dataset = IterableDataset.from_parquet(files)
    dataset = dataset.shuffle(seed=42, buffer_size=setting.count(8, 1000, 1000))
    dataset = dataset.map(encode, batched=True, remove_columns=["text"])
    collator = DataCollatorWithPadding(tokenizer)
    loader = setting.DataLoader(dataset, batch_size=setting.count(8, 32, 32), collate_fn=collator)
    return setting.train(loader, before_epoch=dataset.set_epoch)


class TokenWindows(Dataset):
    def __init__(self, path, block_size):
        self.tokens = np.memmap(path, dtype=np.uint16, mode="r")
        self.block_size = block_size

    def __len__(self):
        return (len(self.tokens) - 1) // self.block_size

    def __getitem__(self, idx):
        start = idx * self.block_size
        chunk = torch.from_numpy(self.tokens[start : start + self.block_size + 1].astype(np.int64))
        return chunk[:-1], chunk[1:]


@program("Windows of a raw token file")
def token_windows(setting):
    path = data.token_file(setting, setting.count(50_000, 10_000_000, 200_000_000))
    return setting.train(setting.DataLoader(TokenWindows(path, 1024), 16, shuffle=True))
