"""Offers a `LightningDataModule` over datasets, and a callback that logs the loaders' stats."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset, IterableDataset

from fastloader.epoch.session import Session
from fastloader.loader import DataLoader
from fastloader.stats.report import Stats

__all__ = ["DataModule", "StatsCallback"]


def _package() -> str:
    """Lightning comes under two names, and a Trainer of one refuses the classes of the other."""
    if "lightning.pytorch" in sys.modules:
        return "lightning.pytorch"
    if "pytorch_lightning" in sys.modules:
        return "pytorch_lightning"
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if importlib.util.find_spec(package.partition(".")[0]):
            return package
    raise ImportError(f"{__name__} needs Lightning. Run `pip install lightning`.")


if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = importlib.import_module(_package())

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",)}
_TRAINING_ONLY = ("shuffle", "sampler", "batch_sampler", "drop_last")


class DataModule(pl.LightningDataModule):
    """Loaders for the given datasets, whose workers start while Lightning sets up the model.

    Args:
        train, val, test, predict: Datasets. All but `train` may be lists of them.
        **options: For every `DataLoader`. `shuffle`, `sampler`, `batch_sampler` and `drop_last`
            apply to `train` alone, which by default is shuffled if it is map-style.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = 1,
        num_workers: int | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size  # Lightning's batch size finder assigns it.
        self._options = {"num_workers": num_workers, **options}
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._datasets = {split: _as_list(data) for split, data in given.items()}
        if not any(self._datasets.values()):
            raise ValueError("DataModule needs a train, val, test or predict dataset.")
        if len(self._datasets["train"]) > 1:
            raise ValueError("train must be one dataset. Join several with ConcatDataset.")
        self._sessions = {
            split: [Session() for _ in datasets] for split, datasets in self._datasets.items()
        }
        for split in given:
            self._loaders(split)  # A bad option is refused now.

    def setup(self, stage: str) -> None:
        stage = getattr(stage, "value", stage)
        for split in _SPLITS_OF_STAGE.get(stage, (stage,)):
            # A forked worker is of use only if it was forked as Lightning will later iterate.
            with self._grad_mode(stage, split):
                for loader in self._loaders(split):
                    loader._start(wait=False)

    def teardown(self, stage: str) -> None:
        for sessions in self._sessions.values():
            for session in sessions:
                session.close()

    def train_dataloader(self) -> Any:
        return self._for_trainer("train")

    def val_dataloader(self) -> Any:
        return self._for_trainer("val") if self._datasets["val"] else []

    def test_dataloader(self) -> Any:
        return self._for_trainer("test")

    def predict_dataloader(self) -> Any:
        return self._for_trainer("predict")

    def _for_trainer(self, split: str) -> Any:
        loaders = self._loaders(split)
        if not loaders:
            raise ValueError(f"This DataModule was given no {split} dataset.")
        return loaders[0] if len(loaders) == 1 else loaders

    def _loaders(self, split: str) -> list[DataLoader[Any]]:
        loaders = []
        for dataset, session in zip(self._datasets[split], self._sessions[split], strict=True):
            loader: DataLoader[Any] = DataLoader(dataset, **self._options_for(split, dataset))
            # Lightning repeats assignments made in a hook on the copy that it builds for DDP.
            loader._session = session
            if loader.worker_init_fn is None and int(os.environ.get("PL_SEED_WORKERS", "0")):
                loader.worker_init_fn = self._worker_seeding()
            loaders.append(loader)
        return loaders

    def _options_for(self, split: str, dataset: Any) -> dict[str, Any]:
        options = {"batch_size": self.batch_size, **self._options}
        if split != "train":
            return {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
        if options.get("batch_sampler") is not None:
            options["batch_size"] = 1
        elif options.get("sampler") is None and not isinstance(dataset, IterableDataset):
            options.setdefault("shuffle", True)
        return options

    def _worker_seeding(self) -> Any:
        """Returns what `seed_everything(workers=True)` has Lightning add too late for `setup`."""
        rank = self.trainer.global_rank if self.trainer else None
        return _seeding_of_rank(rank)

    def _grad_mode(self, stage: str, split: str) -> contextlib.AbstractContextManager[Any]:
        if split == "train":
            return contextlib.nullcontext()
        is_on_gloo = torch.distributed.is_available() and (
            torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo"
        )
        infers = self.trainer is not None and self.trainer.validate_loop.inference_mode
        is_inference = infers and stage != "fit" and not is_on_gloo
        return torch.inference_mode() if is_inference else torch.no_grad()


@functools.cache
def _seeding_of_rank(rank: int | None) -> Any:
    fabric = "lightning.fabric" if pl.__name__ == "lightning.pytorch" else "lightning_fabric"
    seed = importlib.import_module(f"{fabric}.utilities.seed")
    return functools.partial(seed.pl_worker_init_function, rank=rank)


def _as_list(data: Any) -> list[Any]:
    if isinstance(data, list | tuple) and data and all(isinstance(d, Dataset) for d in data):
        return list(data)
    return [] if data is None else [data]


class StatsCallback(pl.Callback):
    """Logs each loader's `stats()` as `fastloader/<loader>/<field>`, and prints them at the end.

    It logs with the Trainer's `log_every_n_steps` and after each epoch. The figures are totals
    so far, and loggers get those of rank 0.

    Args:
        verbose: Whether to print the table and the advice when training or testing ends.
    """

    def __init__(self, verbose: bool = True) -> None:
        self._verbose = verbose

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **more: Any) -> None:
        every = trainer.log_every_n_steps
        if every and trainer.global_step % every == 0:
            _log(trainer, "train", trainer.train_dataloader)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _log(trainer, "train", trainer.train_dataloader)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _log(trainer, "val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _log(trainer, "test", trainer.test_dataloaders)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._print(trainer, "train", trainer.train_dataloader)
        self._print(trainer, "val", trainer.val_dataloaders)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._print(trainer, "test", trainer.test_dataloaders)

    def _print(self, trainer: Any, split: str, loaders: Any) -> None:
        if self._verbose:
            for name, stats in _stats_by_name(split, loaders):
                trainer.print(f"\nfastloader: {name}\n{stats}")


def _stats_by_name(name: str, loaders: Any) -> Iterator[tuple[str, Stats]]:
    if isinstance(loaders, DataLoader):
        yield name, DataLoader.stats(loaders)  # A patched subclass may have its own.
    elif isinstance(loaders, Mapping | list | tuple):
        for key, member in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
            yield from _stats_by_name(f"{name}/{key}", member)


def _figures(split: str, loaders: Any) -> dict[str, float]:
    figures = {}
    for name, stats in _stats_by_name(split, loaders):
        fields = {**vars(stats), **{f"{stage}_s": took for stage, took in stats.seconds.items()}}
        for field, value in fields.items():
            if isinstance(value, int | float):
                figures[f"fastloader/{name}/{field}"] = float(value)
    return figures


def _log(trainer: Any, split: str, loaders: Any) -> None:
    """Not through `LightningModule.log`, which would have the ranks meet for every figure."""
    figures = _figures(split, loaders)
    if figures and not trainer.sanity_checking:
        trainer.callback_metrics.update({name: torch.tensor(f) for name, f in figures.items()})
        for logger in trainer.loggers:
            logger.log_metrics(figures, step=max(trainer.global_step - 1, 0))
