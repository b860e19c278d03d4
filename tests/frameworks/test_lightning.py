"""Lightning's Trainer and Fabric in one process."""

import csv
import logging
import warnings

import lightning.pytorch as pl
import psutil
import pytest
import torch
from lightning.fabric import Fabric
from lightning_kit import Loaders, Model, Noisy, SaveEverywhere, trainer
from loader_kit import StockLoader, eventually, is_running
from torch.utils.data import IterableDataset

import fastloader
from fastloader.compat import checks
from fastloader.integrations.lightning import DataModule, StatsCallback

pytestmark = pytest.mark.imports("lightning")

IS_OLD = pl.__version__ < "2.5"  # It cannot resume exactly but from the end of an epoch.
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def fit(data, seed=1, ckpt_path=None, dropout=0.3, **options):
    pl.seed_everything(seed, workers=True)
    model, fitting = Model(dropout), trainer(**options)
    fitting.fit(model, *data if isinstance(data, list) else [data], ckpt_path=ckpt_path)
    return model, fitting


def are_gone(model):
    return eventually(lambda: not any(map(is_running, set().union(*model.pids.values()))))


@pytest.mark.parametrize("fitting", [{}, {"val_check_interval": 2, "limit_train_batches": 4}])
@pytest.mark.parametrize("persistent", [False, True])
def test_the_weights_are_torchs_and_forks_start_once(fitting, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "prefetch_factor": 1}
    expected, _ = fit(Loaders(StockLoader, **options), **fitting)
    model, _ = fit(Loaders(fastloader.DataLoader, **options), **fitting)
    assert (model.seen, model.weights()) == (expected.seen, expected.weights())
    assert len(model.pids["train"]) == len(model.pids["val"]) == 2
    assert are_gone(model)


def test_spawned_workers_start_once():
    expected, _ = fit(Loaders(StockLoader, num_workers=1))
    model, _ = fit(Loaders(fastloader.DataLoader, num_workers=1, multiprocessing_context="spawn"))
    assert model.weights() == expected.weights()
    assert len(model.pids["train"]) == len(model.pids["val"]) == 1
    assert are_gone(model)


def fork_helpers_have_forked():
    own = psutil.Process()
    try:
        forks = [child for child in own.children() if is_running(child.pid)]
        return all(fork.children() for fork in forks if fork.cmdline() == own.cmdline())
    except psutil.Error:  # One of an earlier test has just gone.
        return False


class NoteChildren(pl.Callback):
    def on_fit_start(self, trainer, model):
        assert eventually(fork_helpers_have_forked)
        self.pids = {child.pid for child in psutil.Process().children(recursive=True)}

    def on_test_start(self, trainer, model):
        self.on_fit_start(trainer, model)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_the_data_module_starts_its_workers_before_the_loop(start_method):
    expected, _ = fit(Loaders(StockLoader, num_workers=1))
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": start_method}
    data, early = DataModule(Noisy(), Noisy(10), Noisy(5), **options), NoteChildren()
    model, fitting = fit(data, callbacks=[early])
    assert model.weights() == expected.weights()
    assert len(model.pids["train"] | model.pids["val"]) == 2
    assert model.pids["train"] | model.pids["val"] <= early.pids
    assert are_gone(model)
    if start_method == "fork":
        fitting.test(model, data, verbose=False)
        assert model.pids["test"] and model.pids["test"] <= early.pids
        assert are_gone(model)


def test_the_data_module_takes_any_of_the_splits():
    model, fitting = fit(DataModule(Noisy(5), batch_size=2, drop_last=True), max_epochs=1)
    assert len(model.seen) == 2
    data = DataModule(test=[Noisy(3), Noisy(4)], predict=Noisy(5), batch_size=2, drop_last=True)
    assert len(fitting.test(model, data, verbose=False)) == 2
    assert fitting.predict(model, data) == [[0, 1], [2, 3], [4]]
    with pytest.raises(ValueError, match="no train dataset"):
        data.train_dataloader()
    with pytest.raises(ValueError, match="worker_mode"):
        DataModule(Noisy(), worker_mode="fibers")
    with pytest.raises(ValueError, match="needs a train"):
        DataModule()


@pytest.mark.parametrize("in_hook", [False, True])
def test_our_arguments_survive_a_rebuild(in_hook):
    extras = {"reuse_workers": False, "worker_mode": "thread", "device": "cpu", "max_restarts": 3}
    made = []

    def make():
        made.append(fastloader.DataLoader(Noisy(4), batch_size=2, num_workers="auto", **extras))
        return made[-1]

    data, predicting = pl.LightningDataModule(), trainer()
    data.predict_dataloader = make
    assert predicting.predict(Model(), data if in_hook else make()) == [[0, 1], [2, 3]]
    rebuilt = predicting.predict_dataloaders
    assert rebuilt is not made[-1]
    assert {name: getattr(rebuilt, name) for name in extras} == extras
    assert type(rebuilt.num_workers) is type(made[-1].num_workers) is not int
    assert rebuilt.stats().lane == "thread"


def test_thread_workers_do_not_reseed_the_model():
    def weights(kind, **options):
        return fit([kind(Plain(), 2, num_workers=2, **options)])[0].weights()

    assert weights(fastloader.DataLoader, worker_mode="thread") == weights(StockLoader)


def test_fabric_trains_to_torchs_weights():
    def train(kind):
        fabric = Fabric(accelerator="cpu")
        fabric.seed_everything(2, workers=True)
        model = Model()
        layers, optimizer = fabric.setup(model.layers, model.configure_optimizers())
        loader = fabric.setup_dataloaders(kind(Noisy(), 2, shuffle=True, num_workers=2))
        pids = set()
        for _ in range(3):
            for values, _, pid in loader:
                optimizer.zero_grad()
                fabric.backward(layers(values).square().mean())
                optimizer.step()
                pids.update(pid.tolist())
        return model.weights(), len(pids)

    assert train(fastloader.DataLoader) == (train(StockLoader)[0], 2)


def test_the_callback_logs_and_prints_the_stats(tmp_path, capsys):
    logger = pl.loggers.CSVLogger(tmp_path)
    data = Loaders(fastloader.DataLoader, num_workers=1)
    _, fitting = fit(data, callbacks=[StatsCallback()], logger=logger, log_every_n_steps=4)
    assert fitting.callback_metrics["fastloader/train/batches"] == 18
    assert fitting.callback_metrics["fastloader/val/worker_starts"] == 1
    assert 0 < fitting.callback_metrics["fastloader/train/wait_fraction"] < 1
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logged = [row["fastloader/train/batches"] for row in csv.DictReader(file)]
    assert {float(value) for value in logged if value} == {4, 6, 8, 12, 16, 18}
    assert capsys.readouterr().out.count("bottleneck") == 2


def test_the_callback_passes_over_other_loaders():
    _, fitting = fit(Loaders(StockLoader), callbacks=[StatsCallback()], max_epochs=1)
    assert not fitting.callback_metrics


class Plain(Noisy):
    def __getitem__(self, index):
        return torch.ones(3), index, 0


class Counting(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield torch.ones(3), self.at, 0
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnIter(fastloader.DataLoader):
    def __iter__(self):
        return self._get_iterator()


def loader_of(name, workers):
    dataset, options = Plain(6), {"shuffle": True}
    if name == "generator":
        options["generator"] = torch.Generator().manual_seed(5)
    elif name == "persistent":
        options["persistent_workers"] = True
    elif name == "chunks":
        options = {"sampler": fastloader.ChunkShuffleSampler(dataset)}
    elif name == "own __iter__":
        return OwnIter(Counting(), 2, num_workers=workers)
    elif name == "stream":
        dataset, options = Counting(), {}
    mode = "process" if name == "stream" else "thread"
    return fastloader.DataLoader(dataset, 2, num_workers=workers, worker_mode=mode, **options)


@pytest.mark.parametrize(
    ("name", "workers", "options"),
    [
        ("shuffle", (0, 2), {}),
        ("shuffle", (2, 0), {"validates": True}),
        ("shuffle", (0, 0), {"validates": True}),
        ("shuffle", (2, 2), {"validates": True, "val_check_interval": 2}),
        ("persistent", (2, 1), {}),
        ("generator", (2, 1), {"validates": True, "val_check_interval": 2}),
        ("generator", (0, 0), {"max_steps": 9, "max_epochs": -1}),
        ("generator", (0, 0), {"limit_train_batches": 2}),
        ("chunks", (2, 0), {"validates": True}),
        ("stream", (0, 0), {}),
        ("stream", (1, 1), {}),
        ("own __iter__", (0, 0), {}),
    ],
    ids=str,
)
def test_every_checkpoint_continues_the_run(name, workers, options, tmp_path):
    options = {"dropout": 0, "num_sanity_val_steps": 0, **options}
    val = [StockLoader(Plain(2))] * options.pop("validates", False)
    saver = SaveEverywhere(tmp_path)

    def run(count, **more):
        return fit([loader_of(name, count), *val], **options, **more)[0]

    whole = run(workers[0], callbacks=[saver])
    wrong = {}
    for path, steps in saver.saved:
        checks._warned.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("error", "The DataLoader's saved position")
            warnings.filterwarnings("ignore" if IS_OLD else "error", "You're resuming")
            warnings.filterwarnings("always", "This version of Lightning")
            resumed = run(workers[1], ckpt_path=path)
        warns = sum("This version of Lightning" in str(each.message) for each in caught)
        assert warns == (IS_OLD and ("max_steps" in options or "epoch" not in path[-10:])), path
        if not warns and (resumed.seen, resumed.weights()) != (whole.seen[steps:], whole.weights()):
            wrong[path.rpartition("/")[2]] = resumed.seen
    assert not wrong, "\n".join(map(str, [whole.seen, *wrong.items()]))


@pytest.mark.skipif(IS_OLD, reason="it repeats the step")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffles_validation", [False, True])
@pytest.mark.parametrize("every", [2, 3])
def test_a_checkpoint_just_before_validation_continues_the_run(
    every, workers, shuffles_validation, tmp_path
):
    def run(**options):
        train = fastloader.DataLoader(Plain(12), 4, shuffle=True, num_workers=workers)
        val = fastloader.DataLoader(Plain(4), 4, shuffle=shuffles_validation)
        return fit([train, val], enable_checkpointing=True, val_check_interval=every, **options)[0]

    def saving():
        return pl.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=every, save_top_k=-1
        )

    whole = run(callbacks=[saving()])
    resumed = run(callbacks=[saving()], ckpt_path=tmp_path / f"step={every}.ckpt")
    assert (resumed.seen, resumed.weights()) == (whole.seen[every:], whole.weights())


@pytest.mark.skipif(IS_OLD, reason="it repeats the step")
@pytest.mark.parametrize("name", ["5-batch", "12-epoch"])
@pytest.mark.parametrize("kind", ["shuffle", "generator", "persistent"])
def test_another_seed_gives_another_run_after_the_interrupted_epoch(name, kind, tmp_path):
    def run(seed, **more):
        options = {
            "generator": {"generator": torch.Generator().manual_seed(seed)},
            "persistent": {"num_workers": 1, "persistent_workers": True},
        }.get(kind, {})
        loader = fastloader.DataLoader(Plain(24), 2, shuffle=True, **options)
        return fit([loader], seed, max_epochs=2, **more)[0]

    whole, steps = run(1, callbacks=[SaveEverywhere(tmp_path)]), int(name.partition("-")[0])
    runs = [run(seed, ckpt_path=tmp_path / f"{name}.ckpt") for seed in (1, 2, 3)]
    assert runs[0].seen == whole.seen[steps:]
    assert all(each.seen[:-12] == whole.seen[steps:12] for each in runs)
    assert len({str(each.seen[-12:]) for each in runs}) == 3


def test_a_stream_of_several_ranks_resumes_on_none(tmp_path, monkeypatch):
    monkeypatch.setattr(fastloader.resume.checkpoint, "rank_and_world", lambda loader: (0, 2))
    fit([loader_of("stream", 0)], max_epochs=1, callbacks=[SaveEverywhere(tmp_path)])
    with pytest.warns(UserWarning, match="one rank in a stream"):
        model, _ = fit([loader_of("stream", 0)], max_epochs=1, ckpt_path=tmp_path / "1-batch.ckpt")
    assert model.seen[0] == (0, [1, 2])


class OfTwoLoaders(Model):
    def training_step(self, batches, position):
        self.seen.append(batches["b"][1].tolist())
        return super().training_step(batches["a"], position)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_checkpoint_continues_two_training_loaders(workers, tmp_path):
    def run(seed, *callbacks, **options):
        pl.seed_everything(seed)
        loaders = {
            name: fastloader.DataLoader(Plain(6), 2, shuffle=True, num_workers=workers)
            for name in "ab"
        }
        trainer(callbacks=[*callbacks]).fit(model := OfTwoLoaders(), loaders, **options)
        return model.seen

    whole = run(1, SaveEverywhere(tmp_path))
    for name in ["6-epoch"] if IS_OLD else ["4-batch", "6-batch", "6-epoch"]:
        assert run(1, ckpt_path=tmp_path / f"{name}.ckpt") == whole[int(name[0]) :], name


class NewEachEpoch(pl.Callback):
    def on_train_epoch_start(self, trainer, model):
        torch.manual_seed(trainer.current_epoch)
        trainer.train_dataloader.dataset.offset = trainer.current_epoch * 100


class Shifted(Plain):
    offset = 0

    def __getitem__(self, index):
        return super().__getitem__(index + self.offset)


def test_after_a_checkpoint_the_epochs_hooks_still_come_first(tmp_path):
    def run(*callbacks, **options):
        loader = fastloader.DataLoader(Shifted(6), 2, shuffle=True, num_workers=1)
        return fit([loader], callbacks=[NewEachEpoch(), *callbacks], **options)[0].seen

    whole = run(SaveEverywhere(tmp_path))
    assert run(ckpt_path=tmp_path / "3-epoch.ckpt") == whole[3:]


def test_a_loop_that_cannot_be_read_gets_one_warning_and_torchs_batches(monkeypatch):
    from lightning.pytorch.loops import _FitLoop

    expected, _ = fit(Loaders(StockLoader))
    monkeypatch.setattr(checks, "_warned", set())
    monkeypatch.setattr(_FitLoop, "_load_combined_loader_states", lambda self: None)
    gone = property(lambda self: self._renamed, lambda self, value: None)
    monkeypatch.setattr(_FitLoop, "_combined_loader_states_to_load", gone, raising=False)
    with pytest.warns(UserWarning, match="This version of Lightning") as caught:
        assert fit(Loaders(fastloader.DataLoader))[0].seen == expected.seen
    assert sum("This version" in str(each.message) for each in caught) == 1
