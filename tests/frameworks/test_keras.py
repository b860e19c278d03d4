"""Keras 3, on the backend that KERAS_BACKEND names, or else on torch."""

import os
import pickle

import keras
import numpy as np
import pytest
import torch
import xarray as xr
from loader_kit import StockLoader

import fastloader
from fastloader.integrations.keras import from_pydataset

pytestmark = pytest.mark.imports("dask", "keras", "xarray")

X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
Y = (X.sum(axis=1) > 0).astype(np.float32)


def trained(data, **options):
    keras.utils.set_random_seed(1)
    layers = [keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    history = model.fit(data, **{"epochs": 3, "verbose": 0, **options}).history
    return model, ([weights.tolist() for weights in model.get_weights()], history)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_fit_gives_torchs_weights_and_starts_workers_once(start_method):
    def loaders(kind, **options):
        dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        return [kind(dataset, 2, shuffle, num_workers=2, **options) for shuffle in (True, False)]

    results = []
    for kind in (StockLoader, fastloader.DataLoader):
        context = start_method if kind is fastloader.DataLoader else "fork"
        train, val = loaders(kind, multiprocessing_context=context)
        torch.manual_seed(0)
        results.append(trained(train, validation_data=val, shuffle=False)[1])
    assert results[1] == results[0]
    assert (train.stats().worker_starts, val.stats().worker_starts) == (1, 1), (
        train.stats().refreshes
    )


class Batches(keras.utils.PyDataset):
    def __init__(self, x=X, **options):
        super().__init__(**options)
        self.x, self.order, self.calls, self.readers = x, np.arange(len(x)), [], set()

    def __len__(self):
        return len(self.order) // 4

    def __getitem__(self, index):
        self.readers.add(os.getpid())
        rows = self.order[4 * index : 4 * index + 4]
        return np.asarray(self.x[rows]), Y[rows]

    def on_epoch_begin(self):
        self.calls.append("begin")

    def on_epoch_end(self):
        self.calls.append("end")
        np.random.shuffle(self.order)


class Endless(Batches):
    num_batches = None

    def __getitem__(self, index):
        return super().__getitem__(index % 6)


@pytest.mark.filterwarnings("error:This version of Keras")
@pytest.mark.parametrize(
    ("kind", "loading", "fitting"),
    [
        (Batches, {}, {}),
        (Batches, {"num_workers": 0}, {"shuffle": False}),
        (Batches, {"num_workers": 2, "worker_mode": "thread"}, {"class_weight": {0: 1, 1: 3}}),
        (Batches, {"num_workers": 2}, {"steps_per_epoch": 2}),
        (Endless, {"num_workers": 2}, {"steps_per_epoch": 4, "shuffle": False}),
    ],
    ids=str,
)
def test_a_pydataset_trains_as_it_does_alone(kind, loading, fitting):
    alone, wrapped = kind(), kind()
    expected = trained(alone, validation_data=Batches(), **fitting)[1]
    with from_pydataset(wrapped, **loading) as train, from_pydataset(Batches(), **loading) as val:
        assert trained(train, validation_data=val, **fitting)[1] == expected
    assert wrapped.calls == alone.calls
    assert train.stats().batches >= 6
    assert not wrapped.readers or train.stats().lane != "process"


def test_predict_and_evaluate_keep_the_order():
    model, _ = trained(Batches(), epochs=1)

    class Fixed(Batches):
        def on_epoch_end(self):
            pass

    with from_pydataset(Fixed(), num_workers=2, shuffle=True) as loader:
        np.testing.assert_array_equal(*(model.predict(d, verbose=0) for d in (loader, Fixed())))
        assert model.evaluate(loader, verbose=0) == model.evaluate(Fixed(), verbose=0)
    assert loader.stats().batches >= 12 and loader.stats().lane == "process"


class Unchanging(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


def test_forks_are_kept_for_a_pydataset_that_does_not_change():
    with from_pydataset(Unchanging(), num_workers=2, multiprocessing_context="fork") as loader:
        trained(loader)
    assert (loader.stats().worker_starts, loader.stats().refreshes) == (1, {})


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_xarray_on_dask_runs_after_the_parent_has_computed(mode, tmp_path):
    xr.Dataset({"x": (("time", "place"), X)}).chunk(time=5).to_zarr(tmp_path / "x.zarr")
    lazy = xr.open_zarr(tmp_path / "x.zarr")["x"].fillna(0)
    assert lazy.chunks and float(lazy.max()) == X.max()  # dask's threads now exist.
    with from_pydataset(Batches(lazy), num_workers=2, worker_mode=mode, timeout=60) as loader:
        assert trained(loader)[1] == trained(Batches())[1]


def test_a_loop_of_your_own_calls_the_hooks():
    dataset = Batches(workers=3)
    with from_pydataset(dataset, shuffle=True) as loader:
        assert (len(loader), loader.num_workers) == (6, 3)
        epochs = [np.concatenate([x for x, _ in loader]) for _ in range(2)]
        np.testing.assert_array_equal(loader[1][0], dataset[1][0])
        assert len(list(pickle.loads(pickle.dumps(loader)))) == 6
    assert dataset.calls == ["begin", "end"] * 2
    assert not np.array_equal(*epochs) and not np.array_equal(epochs[0], X)
    assert all(sorted(epoch.tolist()) == sorted(X.tolist()) for epoch in epochs)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="PyDataset, not list"):
        from_pydataset([1])
    with pytest.raises(ValueError, match="batch_size"):
        from_pydataset(Batches(), batch_size=4)
    with pytest.raises(ValueError, match="endless"):
        from_pydataset(Endless(), shuffle=True)
