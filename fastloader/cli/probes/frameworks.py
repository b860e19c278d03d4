"""Probes the frameworks whose insides fastloader relies on."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fastloader.cli.probes.comparing import Slower, library, require_same
from fastloader.loader import DataLoader

_ROWS = torch.arange(32.0).view(-1, 1)


def lightning(folder: Path) -> str:
    is_standalone = not find_spec("lightning") and find_spec("pytorch_lightning")
    package = library("pytorch_lightning") if is_standalone else library("lightning").pytorch
    seen: list[torch.Tensor] = []

    class Model(package.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch: Any, _: int) -> Any:
            seen.append(batch[0])
            return self.layer(batch[0]).mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.001)

    def fit(kind: Any, epochs: int, checkpoint: Path | None = None) -> Any:
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
        trainer = package.Trainer(
            accelerator="cpu", devices=1, max_epochs=epochs, enable_checkpointing=False, **quiet
        )
        order = torch.Generator().manual_seed(0)
        loader = kind(TensorDataset(_ROWS), 8, shuffle=True, generator=order)
        trainer.fit(Model(), loader, ckpt_path=checkpoint)
        return trainer

    fit(torch.utils.data.DataLoader, 2)
    theirs, seen[:] = seen[:], []
    fit(DataLoader, 1).save_checkpoint(checkpoint := folder / "first.ckpt")
    fit(DataLoader, 2, checkpoint)
    require_same(seen, theirs)
    return "a fit that is resumed from a checkpoint gets the batches of an unbroken one"


def accelerate(_: Path) -> str:
    accelerator = library("accelerate").Accelerator(cpu=True)
    ours = accelerator.prepare(DataLoader(TensorDataset(_ROWS), 8, max_restarts=3))
    require_same(list(ours), list(torch.utils.data.DataLoader(TensorDataset(_ROWS), 8)))
    if getattr(ours, "max_restarts", None) != 3:
        raise Slower("prepare() replaces the loader with torch's, or drops its arguments")
    return "prepare() keeps the loader and its arguments"


def keras(_: Path) -> str:
    os.environ.setdefault("KERAS_BACKEND", "torch")
    package = library("keras")
    from fastloader.integrations.keras import from_pydataset

    class Batches(package.utils.PyDataset):  # type: ignore[name-defined]
        def __len__(self) -> int:
            return 4

        def __getitem__(self, index: int) -> Any:
            return np.full((8, 1), index, np.float32), np.zeros((8, 1), np.float32)

    model = package.Sequential([package.Input((1,)), package.layers.Identity()])
    with from_pydataset(Batches(), num_workers=2, worker_mode="thread") as loader:
        require_same(model.predict(loader, verbose=0), model.predict(Batches(), verbose=0))
        if not loader.stats().batches:
            raise Slower("Keras reads the PyDataset itself, and not through the loader")
    return f"a PyDataset is read through the loader, on the {package.backend.backend()} backend"
