"""Each trusted library's objects and options, changed between epochs by the parent or a worker."""

import contextlib
import importlib
import os
import pickle
import re
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe, same_as_torch, seed_all
from ordinary import Setting, data, text
from PIL import Image
from real_datasets import DATASETS
from requirements import require
from reuse_kit import (
    CHANGED,
    KEPT,
    SPARES,
    UNSEEN,
    changed_in_parent,
    changed_in_worker,
    nothing,
    three_epochs,
    ways_of,
)

import fastloader
from fastloader.reuse import libraries, settings

pytestmark = pytest.mark.imports()  # Each case asks for its own libraries.

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
OBJECTS, OPTIONS = {}, {}


def objects(libraries, in_worker=KEPT):
    """The function gives how to make some state, read it, and change it."""
    return lambda case: OBJECTS.setdefault(case.__name__, (libraries.split(), in_worker, case))


def option(libraries):
    """The function gives a sample function, and a context in which an option has another value."""
    return lambda case: OPTIONS.setdefault(case.__name__, (libraries.split(), case))


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    return Setting(None, tmp_path_factory.mktemp("data"), None)


@contextlib.contextmanager
def assigned(holder, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holder, name, value)
        yield


@contextlib.contextmanager
def calling(setter, value, usual):
    setter(value)
    yield
    setter(usual)


@objects("torchvision")
def image_folder_samples(setting, torchvision):
    return (
        lambda: torchvision.datasets.ImageFolder(data.image_folder(setting, 24)),
        lambda s: s[0][1],
        lambda s: s.samples.reverse(),
    )


@objects("torchvision.transforms")
def v1_crop_size(setting, v1):
    return (
        lambda: v1.Compose([v1.RandomCrop(4), v1.ToTensor()]),
        lambda s: s(Image.fromarray(PIXELS)).sum(),
        lambda s: setattr(s.transforms[0], "size", (s.transforms[0].size[0] + 1, 4)),
    )


@objects("torchvision.transforms.v2")
def v2_steps(setting, v2):
    return (
        lambda: v2.Compose([v2.ToImage(), v2.RandAugment(), v2.ToDtype(torch.float32)]),
        lambda s: float(s(PIXELS).sum()),
        lambda s: s.transforms.append(v2.Normalize([1.0] * 3, [2.0] * 3)),
    )


@objects("torchvision.tv_tensors", SPARES)
def boxes_in_place(setting, tv_tensors):
    return (
        lambda: tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(9, 9)),
        lambda s: s.tolist(),
        lambda s: s.add_(1),
    )


@option("torchvision")
def image_backend(setting, torchvision):
    backend = torchvision.get_image_backend
    return lambda i: backend(), lambda: calling(torchvision.set_image_backend, "accimage", "PIL")


@option("torchvision.tv_tensors")
def return_type(setting, tv_tensors):
    image = tv_tensors.Image(torch.ones(1, 2, 2))
    return lambda i: type(image + 1).__name__, lambda: tv_tensors.set_return_type("TVTensor")


@option("torchvision.transforms")
def patched_method(setting, v1):
    step, image = v1.ToTensor(), lambda: Image.fromarray(PIXELS)
    return lambda i: step(image()), lambda: assigned(v1.ToTensor, "__call__", lambda *_: 1)


@option("torchvision.datasets")
def pillow_through_torchvision(setting, datasets):
    folder = datasets.ImageFolder(data.image_folder(setting, 24))

    def sample(index):
        try:
            return folder[index][0].size[0]
        except Exception:
            return -1

    return sample, lambda: assigned(Image, "MAX_IMAGE_PIXELS", 10)


@objects("timm.data")
def timm_magnitude(setting, timm):
    def change(transform):
        for step in transform.transforms[2].ops:
            step.magnitude, step.prob = step.magnitude + 3, 1

    return (
        lambda: timm.create_transform(8, is_training=True, auto_augment="rand-m1-n4", re_prob=0.5),
        lambda s: s(Image.fromarray(PIXELS)),
        change,
    )


@objects("albumentations")
def albumentations_generators(setting, A):
    def make():
        return A.Compose([A.RandomCrop(8, 8), A.GaussNoise(p=1), A.Affine(rotate=(-9, 9))], seed=1)

    return make, lambda s: s(image=PIXELS)["image"], lambda s: s(image=PIXELS)


@objects("albumentations albucore")
def albumentations_probability(setting, A, albucore):
    return (
        lambda: A.Compose([A.HorizontalFlip(p=0)], seed=1),
        lambda s: albucore.add(s(image=PIXELS)["image"], 1),
        lambda s: setattr(s.transforms[0], "p", 1 - s.transforms[0].p),
    )


@option("cv2")
def opencv_optimisation(setting, cv2):
    return lambda i: cv2.useOptimized(), lambda: calling(cv2.setUseOptimized, False, True)


@objects("cv2")
def opencv_threads(setting, cv2):
    return (
        lambda: cv2.setNumThreads(1),
        lambda _: cv2.getNumThreads(),
        lambda _: cv2.setNumThreads(cv2.getNumThreads() + 1),
    )


@objects("scipy.sparse scipy.ndimage", SPARES)
def sparse_matrix(setting, sparse, ndimage):
    return (
        lambda: sparse.csr_matrix(np.eye(4)),
        lambda s: ndimage.gaussian_filter(s[1].toarray(), 1),
        lambda s: s.data.__iadd__(1),
    )


def frame(pd):
    return pd.DataFrame(
        {
            "name": [f"{row}.jpg" for row in range(9)],
            "object": pd.Series([[row] for row in range(9)], dtype=object),
            "weight": np.arange(9.0),
            "count": pd.array([1, None, 3] * 3, "Int64"),
            "kind": pd.Categorical(list("abc") * 3),
            "time": pd.date_range("2000", periods=9, tz="UTC"),
        }
    )


def read_frame(table):
    return repr([table.iloc[1].to_dict(), table["weight"].iloc[1], table.index[1], table.attrs])


FRAME_CHANGES = {
    "a_number": lambda s: s.loc.__setitem__((1, "weight"), s.at[1, "weight"] + 1),
    "a_string": lambda s: s.loc.__setitem__((1, "name"), s.at[1, "name"] + "x"),
    "a_null": lambda s: s.loc.__setitem__((1, "count"), 5),
    "a_category": lambda s: s.loc.__setitem__((1, "kind"), "c"),
    "a_time": lambda s: s.loc.__setitem__((1, "time"), s.at[5, "time"]),
    "a_new_column": lambda s: s.__setitem__(f"new{s.shape[1]}", 1),
    "its_order": lambda s: s.sort_values("weight", ascending=False, inplace=True),
    "its_index": lambda s: setattr(s, "index", s.index + 1),
    "a_column_name": lambda s: s.rename(columns={"name": "path"}, inplace=True),
}
for _name, _change in FRAME_CHANGES.items():
    OBJECTS[f"frame_{_name}"] = (
        ["pandas"],
        SPARES,
        lambda setting, pd, change=_change: (lambda: frame(pd), read_frame, change),
    )


@objects("pandas")
def frame_object_in_a_cell(setting, pd):
    return lambda: frame(pd), read_frame, lambda s: s.at[1, "object"].append(1)


@objects("pandas")
def frame_attrs(setting, pd):
    return lambda: frame(pd), read_frame, lambda s: s.attrs.update({len(s.attrs): 1})


@objects("pandas", SPARES)
def series_with_levels(setting, pd):
    return (
        lambda: pd.Series(np.arange(4.0), pd.MultiIndex.from_product([["a", "b"], [1, 2]])),
        lambda s: repr([s.loc["b", 1], s.index.names]),
        lambda s: s.index.set_names([f"{s.index.names[0]}x", "y"], inplace=True),
    )


@option("pandas")
def pandas_precision(setting, pd):
    series = pd.Series([1 / 3])
    return lambda i: series.to_string(), lambda: pd.option_context("display.precision", 2)


@objects("pyarrow")
def arrow_table(setting, pa):
    return (
        lambda: [pa.table({"x": range(99)})],
        lambda s: s[0]["x"][0].as_py(),
        lambda s: s.__setitem__(0, s[0].slice(1)),
    )


@objects("datasets")
def arrow_dataset_format(setting, datasets):
    return (
        lambda: datasets.Dataset.from_dict({"x": [[1, 2]] * 4, "y": range(4)}),
        lambda s: repr(s[1]),
        lambda s: s.set_format("numpy" if s.format["type"] is None else "torch", ["x"]),
    )


@objects("datasets fsspec")
def stream_position(setting, datasets, fsspec):
    def advance(stream):
        next(iter(stream))
        stream.load_state_dict(stream.state_dict())

    files = data.parquet_files(setting, 64)
    return (
        lambda: datasets.IterableDataset.from_parquet(files),
        lambda s: next(iter(s))["text"],
        advance,
    )


@option("datasets")
def datasets_config(setting, datasets):
    images = datasets.Dataset.from_dict({"x": [Image.fromarray(PIXELS)]})

    def decoded(index):
        try:
            return images[0]["x"].size[0]
        except ImportError:
            return -1

    return decoded, lambda: assigned(datasets.config, "PIL_AVAILABLE", False)


@option("fsspec")
def fsspec_config(setting, fsspec):
    @contextlib.contextmanager
    def changed():
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(fsspec.config.conf, "file", {"auto_mkdir": True})
            yield

    return lambda i: fsspec.filesystem("file").auto_mkdir, changed


def encode(tokenizer):
    return repr(tokenizer(["w1 W2 new0", "w3"], padding=True, truncation=True)["input_ids"])


@objects("transformers")
def tokenizer_padding_side(setting, transformers):
    return (
        lambda: text.load_tokenizer(setting),
        encode,
        lambda s: setattr(s, "padding_side", {"left": "right", "right": "left"}[s.padding_side]),
    )


@objects("transformers", SPARES)
def tokenizer_new_token(setting, transformers):
    return lambda: text.load_tokenizer(setting), encode, lambda s: s.add_tokens(["new0"])


def bare_tokenizer(setting, tokenizers):
    path = str(data.tokenizer_folder(setting) / "tokenizer.json")
    return lambda: tokenizers.Tokenizer.from_file(path), lambda s: repr(s.encode("w1 W2 w3 ?").ids)


@objects("tokenizers transformers")
def tokenizer_truncation(setting, tokenizers, _):
    return *bare_tokenizer(setting, tokenizers), lambda s: s.enable_truncation(3)


@objects("tokenizers transformers", SPARES)
def tokenizer_normalizer(setting, tokenizers, _):
    return *bare_tokenizer(setting, tokenizers), lambda s: setattr(s.normalizer, "lowercase", False)


@objects("tokenizers transformers", SPARES)
def tokenizer_model(setting, tokenizers, _):
    return *bare_tokenizer(setting, tokenizers), lambda s: setattr(s.model, "unk_token", "w5")


@objects("webdataset")
def shard_pipeline(setting, wds):
    shards = data.tar_shards(setting, 32)
    return (
        lambda: wds.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple("cls"),
        lambda s: next(iter(s))[0],
        lambda s: s.pipeline.append(wds.map_tuple(abs_plus_one)),
    )


def abs_plus_one(label):
    return abs(label) + 1


@objects("soundfile")
def clip_paths(setting, sf):
    folder = data.wav_folder(setting, 24)
    return (
        lambda: sorted(folder.iterdir()),
        lambda s: sf.read(s[0], frames=9)[0],
        lambda s: s.append(s.pop(0)),
    )


@objects("xarray", SPARES)
def xarray_values(setting, xr):
    return (
        lambda: xr.Dataset({"x": ("t", np.arange(4.0))}, {"t": [5, 6, 7, 8]}),
        lambda s: s["x"].sel(t=6).item(),
        lambda s: s["x"].values.__iadd__(1),
    )


def open_weather(setting, xr, chunks):
    return xr.open_zarr(data.weather_store(setting, 17), chunks=chunks, consolidated=False)


@objects("xarray zarr")
def xarray_attrs(setting, xr, _):
    return (
        lambda: open_weather(setting, xr, None),
        lambda s: s["t2m"].isel(time=1, lat=0).values + len(s.attrs),
        lambda s: s.attrs.update({f"a{len(s.attrs)}": 1}),
    )


@objects("xarray zarr dask")
def xarray_on_dask(setting, xr, *_):
    return (
        lambda: [open_weather(setting, xr, {})["t2m"]],
        lambda s: s[0].isel(time=1, lat=0).compute(scheduler="synchronous").values,
        lambda s: s.__setitem__(0, s[0] + 1),
    )


@option("xarray")
def xarray_join(setting, xr):
    one, other = (xr.DataArray([1.0, 2.0], {"t": [at, at + 1]}) for at in (0, 1))
    return lambda i: (one + other).size, lambda: xr.set_options(arithmetic_join="outer")


@option("dask.array")
def dask_chunk_size(setting, da):
    config = importlib.import_module("dask.config")
    return lambda i: da.zeros(9999).npartitions, lambda: config.set({"array.chunk-size": "1KiB"})


@objects("packaging.version")
def least_version(setting, version):
    return (
        lambda: [version.Version("1.0")],
        lambda s: max(s[0], version.parse("1.5")).public,
        lambda s: s.__setitem__(0, version.Version(f"{s[0].major + 1}.0")),
    )


@objects("tqdm")
def progress_bar(setting, tqdm):
    return lambda: [1], lambda s: sum(tqdm.tqdm(s, disable=True)), lambda s: s.append(1)


@option("numpy")
def numpy_printing(setting, np):
    return lambda i: str(np.array([1 / 3])), lambda: np.printoptions(precision=2)


@option("torch")
def torch_backend_flag(setting, torch):
    return lambda i: torch.backends.cudnn.benchmark, lambda: assigned(
        torch.backends.cudnn, "benchmark", True
    )


@objects("cloudpickle")
def pickled_closure(setting, cloudpickle):
    return lambda: [1], lambda s: len(pickle.loads(cloudpickle.dumps(s))), lambda s: s.append(1)


@objects("toolz")
def curried(setting, toolz):
    return (
        lambda: toolz.curry(sum)(start=0),
        lambda s: s([1]),
        lambda s: s.keywords.update(start=s.keywords["start"] + 1),
    )


@objects("zarr numcodecs")
def zarr_shape(setting, zarr, numcodecs):
    def make():
        options = {"shape": (4,), "dtype": "i4", "zarr_format": 2, "overwrite": True}
        return zarr.create_array(setting.folder / "z", compressors=numcodecs.Zstd(), **options)

    return make, lambda s: len(s[:]), lambda s: s.resize((s.shape[0] + 1,))


@option("zarr")
def zarr_order(setting, zarr):
    def sample(index):
        return zarr.zeros((2, 2))[:].flags.f_contiguous

    return sample, lambda: zarr.config.set({"array.order": "F"})


def load(setting, names, case):
    modules = [pytest.importorskip(name) for name in names]
    seed_all(0)
    return case(setting, *modules)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_change_in_the_parent_is_seen(name, setting):
    names, _, case = OBJECTS[name]
    make, read, change = load(setting, names, case)

    def read_twice(change):
        state = make()
        seed_all(0)
        change(state)
        seed_all(0)
        return describe(read(state))

    assert read_twice(change) != read_twice(id), "the change must show in a sample"
    assert "changed" in changed_in_parent(make, read, change)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_change_in_a_worker_is_gone(name, setting):
    names, ways, case = OBJECTS[name]
    changed_in_worker(*load(setting, names, case), ways)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_seen(name, setting):
    sample, changed = load(setting, *OPTIONS[name])
    usual = describe(sample(0))
    with changed():
        assert describe(sample(0)) != usual, "the option must show in a sample"
    # A fork changes fsspec's classes, so the first comparison with the fork helper finds a change.
    ways = "new new" if name == "fsspec_config" else CHANGED
    assert "changed" in three_epochs(lambda: (sample, changed), ways)


OVER_NUMPY = {
    "Array": lambda pa, values: pa.array(values),
    "ChunkedArray": lambda pa, values: pa.chunked_array([[7], values]),
    "ListArray": lambda pa, values: pa.ListArray.from_arrays([0, 4], values),
    "Table": lambda pa, values: pa.table({"text": [*"abcd"], "x": values}),
    "RecordBatch": lambda pa, values: pa.record_batch({"x": values}),
}


@pytest.mark.parametrize("name", OVER_NUMPY)
def test_an_edit_of_memory_that_arrow_has_borrowed_is_seen(name):
    pa = pytest.importorskip("pyarrow")

    def case():
        held = OVER_NUMPY[name](pa, values := np.arange(4))
        return (lambda index: held.to_pylist()), lambda: values.fill(values[0] + 1)

    assert "changed" in three_epochs(case, CHANGED)


def test_a_row_that_arrow_has_borrowed_cannot_be_compared():
    pa = pytest.importorskip("pyarrow")

    def case():
        row = OVER_NUMPY["ListArray"](pa, values := np.arange(4))[0]
        return (lambda index: row.as_py()), lambda: values.fill(values[0] + 1)

    assert "is a ListScalar" in three_epochs(case, UNSEEN)


def test_an_edit_of_the_frame_behind_a_hugging_face_dataset_is_seen():
    datasets, pd = map(pytest.importorskip, ("datasets", "pandas"))

    def case():
        rows = datasets.Dataset.from_pandas(frame := pd.DataFrame({"label": [0, 1]}))
        return (lambda index: rows[0]), lambda: frame.iat.__setitem__((0, 0), frame.iat[0, 0] + 1)

    assert "changed" in three_epochs(case, CHANGED)


def test_a_mapped_table_of_many_batches_keeps_its_workers(tmp_path):
    datasets, pa = map(pytest.importorskip, ("datasets", "pyarrow"))
    table = pa.table({"x": range(50_000)})
    with pa.ipc.new_stream(path := str(tmp_path / "rows.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    rows = datasets.Dataset.from_file(path)
    three_epochs(lambda: ((lambda index: rows[index]), nothing), KEPT)


def test_opencvs_own_generator_cannot_be_compared():
    cv2 = pytest.importorskip("cv2")
    randu = cv2.randu
    for sample in (lambda i: cv2.randu(np.zeros(2), 0, 1), lambda i: randu(np.zeros(2), 0, 1)):
        assert "generator inside cv2" in three_epochs(lambda f=sample: (f, nothing), UNSEEN)


def test_a_compiled_type_with_no_adapter_cannot_be_compared(setting):
    sf = pytest.importorskip("soundfile")
    with sf.SoundFile(data.wav_folder(setting, 24) / "000000.wav") as clip:
        assert "cannot be seen" in three_epochs(lambda: (lambda i: clip.frames, nothing), UNSEEN)


@pytest.mark.parametrize(
    ("held", "ways"), [("environment", KEPT), ("reader", CHANGED), ("writer", UNSEEN)]
)
def test_lmdb_is_written_between_epochs(tmp_path, held, ways):
    lmdb = pytest.importorskip("lmdb")
    opened = []

    def case():
        env = lmdb.open(str(tmp_path / str(len(opened))), lock=False)
        with env.begin(write=True) as txn:
            txn.put(b"key", pickle.dumps(1))
        holder = [env if held == "environment" else env.begin(write=held == "writer")]
        opened.append(env)

        def sample(index):
            return pickle.loads((env.begin() if held == "environment" else holder[0]).get(b"key"))

        def write():
            if held == "writer":
                holder[0].put(b"key", pickle.dumps(2))
                return
            with env.begin(write=True) as txn:
                txn.put(b"key", pickle.dumps(2))
            if held == "reader":
                holder[0] = env.begin()

        return sample, write

    three_epochs(case, ways)


def test_a_listing_that_fsspec_remembers_is_forgotten(tmp_path):
    fsspec = pytest.importorskip("fsspec")

    def case():
        def write(count):
            with zipfile.ZipFile(tmp_path / "shards.zip", "w") as archive:
                for number in range(count):
                    archive.writestr(f"{number}.tar", "")

        write(1)
        return lambda i: len(Bucket(str(tmp_path / "shards.zip")).ls("")), lambda: write(2)

    class Bucket(fsspec.AbstractFileSystem):
        """Like a cloud's, it is made once for each address, and remembers its listings."""

        def ls(self, path):
            if path not in self.dircache:
                with zipfile.ZipFile(self.storage_args[0]) as archive:
                    self.dircache[path] = archive.namelist()
            return self.dircache[path]

    three_epochs(case, SPARES)


LEVEL = 1


def test_a_global_that_only_a_query_names_is_seen(monkeypatch):
    table = pytest.importorskip("pandas").DataFrame({"x": range(9)})

    def case():
        monkeypatch.undo()
        return lambda i: len(table.query("x <= @LEVEL")), lambda: monkeypatch.setitem(
            globals(), "LEVEL", 5
        )

    assert "f_globals" in three_epochs(case, UNSEEN)


def test_a_global_that_only_an_accessor_names_is_seen(monkeypatch):
    xr = pytest.importorskip("xarray")

    @xr.register_dataarray_accessor("levelled")
    class Levelled:
        def __init__(self, array):
            self.value = LEVEL

    def case():
        monkeypatch.undo()
        return lambda i: xr.DataArray(0).levelled.value, lambda: monkeypatch.setitem(
            globals(), "LEVEL", 5
        )

    assert "LEVEL changed" in three_epochs(case, CHANGED)


@pytest.mark.parametrize("lane", ["native", "process"])
@pytest.mark.parametrize("is_torchvisions", [False, True])
def test_a_replaced_pil_loader_is_seen(setting, monkeypatch, lane, is_torchvisions):
    torchvision = pytest.importorskip("torchvision")
    steps = torchvision.transforms
    recipe = steps.Compose([steps.Resize((8, 8)), steps.ToTensor()])

    def program(make_loader):
        monkeypatch.undo()
        dataset = torchvision.datasets.ImageFolder(data.image_folder(setting, 24), recipe)
        loader = make_loader(dataset, 8, num_workers=2)
        epochs = [list(loader), list(loader)]
        assert make_loader is StockLoader or loader.stats().lane == lane
        red = Image.new("RGB", (9, 9), "red")
        if is_torchvisions:  # It gives a tensor, which ToTensor refuses.
            monkeypatch.setattr(
                torchvision.datasets.folder, "pil_loader", torchvision.io.read_image
            )
            with pytest.raises(TypeError, match="pic should be"):
                list(loader)
        monkeypatch.setattr(torchvision.datasets.folder, "pil_loader", lambda path: red)
        return [*epochs, list(loader)]

    same_as_torch(program, worker_mode="auto" if lane == "native" else lane).close()


ON_DASKS_THREADS = """
import atexit, xarray
def sample(maps, index): return maps[index : index + 2].fillna(0).values.sum()
def with_a_hook(maps, index): return atexit.register(int) and sample(maps, index)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_exit_hook_of_dasks_pool_does_not_end_a_worker(tmp_path, monkeypatch, method):
    require("xarray", "dask")
    (tmp_path / f"maps_{method}.py").write_text(ON_DASKS_THREADS)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(f"maps_{method}")
    maps = module.xarray.DataArray(np.arange(4.0)).chunk(1)
    options = {"num_workers": 1, "multiprocessing_context": method}
    for sample, way in [(module.sample, "kept"), (module.with_a_hook, "spares")]:
        with fastloader.DataLoader(Calls(partial(sample, maps), 2), None, **options) as loader:
            assert [*loader, *loader] == [1, 3] * 2
            assert ways_of(loader) == ["new", way], loader.stats().pass_starts


NUMBA = """
import numba, numpy as np
seed, draw = numba.njit(lambda: np.random.seed(1)), numba.njit(lambda: np.random.rand())
seed()
def sample(index): return draw()
"""


def test_numbas_generator_starts_over_under_spawn(tmp_path, monkeypatch):
    pytest.importorskip("numba")
    (tmp_path / "jitted.py").write_text(NUMBA)
    monkeypatch.syspath_prepend(tmp_path)
    dataset = Calls(importlib.import_module("jitted").sample, 2)
    options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    with fastloader.DataLoader(dataset, None, **options) as loader:
        assert list(loader) == list(loader) and ways_of(loader) == ["new", "spares"]


@pytest.mark.parametrize("name", DATASETS)
def test_no_pass_after_the_second_forks_on_the_training_thread(name, tmp_path):
    names, make = DATASETS[name]
    require(*names)

    def program(make_loader):
        (folder := tmp_path / make_loader.__name__).mkdir()
        dataset, options = make(folder)
        loader = make_loader(dataset, 2, shuffle=True, num_workers=2, **options)
        return [[*map(tensors_in, loader)] for _ in range(4)]

    with same_as_torch(program) as loader:
        assert "new" not in ways_of(loader)[2:], loader.stats().pass_starts


def tensors_in(batch):
    """Without the notes that MONAI and PyG keep beside them, which name files and objects."""
    if isinstance(batch, torch.Tensor):
        return batch.as_subclass(torch.Tensor)
    parts = dict(batch.items()).values() if hasattr(batch, "items") else batch
    return [tensors_in(part) for part in parts if not isinstance(part, str)]


# Setters that need no row: what they set cannot show in a batch, or is compared in another way.
NO_ROW = {
    "torch._C": r"""
        .*(cu(da|dnn|blas)|miopen|rocm|xla|ipu|gpu|blas_pref|linalg_pref|sm_carve|mobile|sdp_use).*
        .*(worker|trac(e|ing)|warn_|error_msg|throw_on|thread_name|format_with|graph_exec_group).*
        .*(dispatch|dtensor|lift|metaclass|metadata|cached_tensors|grad_layout|capture|skip_next).*
        _register_.* _set_(conj|neg|default_tensor_type|fp32_precision_setter)
        set_(autocast_.*|flush_denormal|num_threads|num_interop_threads)
    """,
    "numpy._core._multiarray_umath": ".*(hugepage|mem_policy|typeDict|datetimeparse_function)",
    "PIL._imaging": "set_(alignment|block_size|blocks_max|use_block_allocator)",
    "cv2": "_?register.* set(Identity|Mouse|Trackbar|Window|RNGSeed).*",
    "pyarrow.lib": "enable_signal_.* register_extension_type set_(memory_pool|timezone_db_path)",
    **dict.fromkeys(("h5py.h5", "tokenizers.tokenizers"), ""),
    "lmdb": "enable_drop_gil",
    "pandas._libs.lib": "set_module",
    "_csv": "register_dialect",
    **dict.fromkeys(("pycocotools._mask", "numcodecs.zstd", "_pickle", "_json"), ""),
}


@pytest.mark.parametrize("module_name", NO_ROW)
def test_each_setter_that_a_library_has_in_c_has_a_row(module_name):
    module, library = pytest.importorskip(module_name), libraries.library_of(module_name)
    rows = {setter for _, setter, _ in library.accessors()}
    setters = {name for name in dir(module) if libraries.SETTER.fullmatch(name)} - rows
    excused = re.compile("|".join(NO_ROW[module_name].split())).fullmatch
    assert sorted(name for name in setters if not excused(name)) == []


def test_each_row_has_a_getter_that_works():
    for name, library in libraries.TRUSTED.items():
        for module, _, getter in library.accessors() if pytest.importorskip(name) else ():
            assert f"{module}.{getter}()" in settings.of_libraries()


def test_every_trusted_library_is_tested():
    tested = {
        name.partition(".")[0]
        for case in (*OBJECTS.values(), *OPTIONS.values())
        for name in case[0]
    }
    tested |= {name for names, _ in DATASETS.values() for name in names} & set(libraries.TRUSTED)
    tested |= {"lmdb", "torch", "numpy", "h5py", "PIL", "fastloader", "typing_extensions"}
    assert set(libraries.TRUSTED) == tested
