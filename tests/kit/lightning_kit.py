"""A tiny Lightning model that remembers what it was given."""

import lightning.pytorch as pl
import numpy as np
import torch
from loader_kit import own_pid
from torch.utils.data import Dataset


class Noisy(Dataset):
    """Its samples are augmented from both global generators, and say who loaded them."""

    def __init__(self, length=12):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.randn(3) + np.random.rand() + index / 10, index, own_pid(0)


class Model(pl.LightningModule):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(3, 1))
        self.seen = []  # The epoch and the indices of each training step.
        self.pids = {"train": set(), "val": set(), "test": set()}

    def training_step(self, batch, position):
        self.seen.append((self.current_epoch, batch[1].tolist()))
        self.pids["train"].update(batch[2].tolist())
        return (self.layers(batch[0]).squeeze(1) - batch[1] / 10).square().mean()

    def validation_step(self, batch, position, dataloader_idx=0):
        self.pids["val"].update(batch[2].tolist())

    def test_step(self, batch, position, dataloader_idx=0):
        self.pids["test"].update(batch[2].tolist())

    def predict_step(self, batch, position):
        return batch[1].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def weights(self):
        return [parameter.tolist() for parameter in self.parameters()]


class Loaders(pl.LightningDataModule):
    def __init__(self, kind, **options):
        super().__init__()
        self.kind, self.options = kind, options

    def train_dataloader(self):
        return self.kind(Noisy(), batch_size=2, shuffle=True, **self.options)

    def val_dataloader(self):
        return self.kind(Noisy(10), batch_size=2, **self.options)


class SaveEverywhere(pl.Callback):
    """Notes each checkpoint's path with the number of steps before it."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, where):
        path = f"{self.folder}/{len(model.seen)}-{where}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, len(model.seen)))

    def on_train_batch_end(self, trainer, model, *rest):
        self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def trainer(**options):
    silent = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {**dict.fromkeys(silent, False), "accelerator": "cpu", "max_epochs": 3}
    return pl.Trainer(**{**defaults, **options})
