"""Under `fastloader run`. Lightning starts the second rank, and each rank checks its own part."""

import json
import multiprocessing
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
from lightning.fabric import Fabric
from lightning_kit import Loaders, Model, Noisy, SaveEverywhere, trainer
from loader_kit import eventually
from torch.utils.data import DataLoader

import fastloader
from fastloader.integrations.lightning import DataModule, StatsCallback
from fastloader.pool.base import open_pools

multiprocessing.set_start_method("fork")  # Under any other, workers would run this script too.
folder = Path(sys.argv[1])
warnings.filterwarnings("error", "The DataLoader's saved position")


def fit(data, ckpt_path=None, **options):
    pl.seed_everything(1, workers=True)
    model, fitting = Model(), trainer(devices=2, strategy="ddp", max_epochs=2, **options)
    fitting.fit(model, data, ckpt_path=ckpt_path)
    return model, fitting


saver = SaveEverywhere(folder)
whole, fitting = fit(Loaders(DataLoader, num_workers=2), callbacks=[saver, StatsCallback(False)])
assert type(fitting.train_dataloader) is fastloader.DataLoader
assert fitting.callback_metrics["fastloader/train/batches"] == 6
assert len(whole.pids["train"]) == len(whole.pids["val"]) == 2
(folder / f"{fitting.global_rank}.json").write_text(json.dumps(whole.seen))

for path, steps in saver.saved:
    resumed, _ = fit(Loaders(DataLoader, num_workers=1), path)
    assert resumed.seen == whole.seen[steps:], (path, resumed.seen, whole.seen)

fastloader.unpatch()
stock, _ = fit(Loaders(DataLoader, num_workers=2))
assert (stock.seen, stock.weights()) == (whole.seen, whole.weights())


class NoteChildren(pl.Callback):
    def on_fit_start(self, trainer, model):
        started = [worker.process for pool in open_pools for worker in pool._workers.values()]
        assert eventually(lambda: all(process.pid for process in started))  # A child forks them.
        self.pids = {process.pid for process in started}


early = NoteChildren()
model, _ = fit(DataModule(Noisy(), Noisy(10), batch_size=2, num_workers=2), callbacks=[early])
assert model.weights() == stock.weights()
assert model.pids["train"] | model.pids["val"] <= early.pids

made = fastloader.DataLoader(Noisy(), batch_size=2, num_workers="auto", max_restarts=2)
model, fitting = fit(made)
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.strategy._launcher, fabric._launched = None, True  # The ranks are running already.
fabric.strategy.cluster_environment = fitting.strategy.cluster_environment
for rebuilt in (fitting.train_dataloader, fabric.setup_dataloaders(made)._dataloader):
    assert rebuilt is not made and (len(rebuilt), rebuilt.max_restarts) == (3, 2)
    assert type(rebuilt.num_workers) is type(made.num_workers)
