"""Programs written to tell kept workers from fresh ones. Each also says which it must get."""

import atexit
import collections
import contextlib
import dataclasses
import enum
import functools
import io
import itertools
import linecache
import logging
import multiprocessing
import operator
import os
import pathlib
import pydoc
import random
import subprocess
import threading
import time
import types

import numpy as np
import psutil
import pytest
import reuse_config
import torch
from loader_kit import Calls, eventually, is_running, own_pid, pids_of, same_as_torch
from PIL import Image, ImageFile
from reuse_kit import (
    CHANGED,
    KEPT,
    SPARES,
    UNSEEN,
    changed_in_parent,
    changed_in_worker,
    nothing,
    three_epochs,
)
from torch.utils.data import Dataset, Subset, TensorDataset, get_worker_info

import fastloader
from fastloader.pool import forked_host
from fastloader.reuse import comparison
from fastloader.system import resources

LEVEL = 0
SEEN = []
RNG = np.random.default_rng(3)
TICKETS = itertools.count()


@dataclasses.dataclass
class Settings:
    rate: float = 0.0
    tags: list = dataclasses.field(default_factory=list)


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self):
        self.value = 0


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


Pair = collections.namedtuple("Pair", "left right")

# How to make some state, read it, and change it.
STATE = {
    "attribute": (Settings, lambda s: s.rate, lambda s: setattr(s, "rate", s.rate + 1)),
    "signed zero": (Settings, lambda s: str(s.rate), lambda s: setattr(s, "rate", -s.rate)),
    "int to float": (lambda: [1], lambda s: str(s[0]), lambda s: s.__setitem__(0, 1.0)),
    "nested list": (Settings, lambda s: len(s.tags), lambda s: s.tags.append(1)),
    "slot": (Slotted, lambda s: s.value, lambda s: setattr(s, "value", s.value + 1)),
    "new slot": (Slotted, lambda s: hasattr(s, "unset"), lambda s: setattr(s, "unset", 1)),
    "new attribute": (types.SimpleNamespace, lambda s: len(vars(s)), lambda s: setattr(s, "a", 1)),
    "set": (lambda: {1}, len, lambda s: s.add(len(s) + 1)),
    "deque": (lambda: collections.deque([1, 2, 3]), lambda s: s[0], lambda s: s.rotate()),
    "dict order": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda s: next(iter(s)),
        lambda s: s.move_to_end(next(iter(s))),
    ),
    "defaultdict": (lambda: collections.defaultdict(list), len, lambda s: s[len(s)]),
    "counter": (collections.Counter, lambda s: s["a"], lambda s: s.update("a")),
    "namedtuple": (lambda: Pair([0], 1), lambda s: len(s.left), lambda s: s.left.append(0)),
    "enum": (lambda: [Colour.RED], lambda s: s[0].value, lambda s: s.insert(0, Colour.BLUE)),
    "path": (lambda: [pathlib.Path("a")], lambda s: str(s[0]), lambda s: s.insert(0, s[0] / "b")),
    "aliasing": (
        lambda: [[], []],
        lambda s: s[0] is s[1],
        lambda s: s.__setitem__(0, s[1]),
    ),
    "partial": (
        lambda: functools.partial(int, "11", base=2),
        lambda s: s(),
        lambda s: s.keywords.update(base=3),
    ),
    "module": (torch.nn.Dropout, lambda s: s.training, lambda s: s.eval()),
    "random": (lambda: random.Random(1), lambda s: s.getstate()[1][-1], lambda s: s.random()),
    "RandomState": (lambda: np.random.RandomState(1), lambda s: s.randn(), lambda s: s.randn()),
    "Generator": (lambda: np.random.default_rng(1), lambda s: s.random(), lambda s: s.random()),
    "bit generator": (
        lambda: np.random.PCG64(1),
        lambda s: s.random_raw() % 99,
        lambda s: s.random_raw(),
    ),
    "BytesIO": (lambda: io.BytesIO(bytes(99)), lambda s: s.tell(), lambda s: s.read(1)),
    "long list": (
        lambda: [(f"{i}.jpg", i) for i in range(300_000)],
        lambda s: s[200_000],
        lambda s: s.__setitem__(200_000, ("new", s[200_000][1] + 1)),
    ),
    "many paths": (
        lambda: [pathlib.Path(str(i)) for i in range(30_000)],
        lambda s: str(s[-1]),
        lambda s: s.append(s[-1] / "x"),
    ),
    "many dicts": (
        lambda: [{"id": i, "box": [0.5, i]} for i in range(30_000)],
        lambda s: s[-2]["box"][1],
        lambda s: s[-2]["box"].insert(1, len(s[-2]["box"])),
    ),
    "many instances": (
        lambda: [Settings() for _ in range(30_000)],
        lambda s: s[-2].rate,
        lambda s: setattr(s[-2], "rate", s[-2].rate + 1),
    ),
    "torch generator": (
        lambda: torch.Generator().manual_seed(1),
        lambda s: torch.rand((), generator=s),
        lambda s: torch.rand((), generator=s),
    ),
}
# A worker cannot put these back, so it exits.
BUFFERS = {
    "array": (lambda: np.zeros(9), lambda s: s[4], lambda s: s.__iadd__(1)),
    "array view": (lambda: np.zeros((3, 3))[:, 1], lambda s: s[2], lambda s: s.__iadd__(1)),
    "tensor": (lambda: torch.zeros(9), lambda s: float(s[4]), lambda s: s.numpy().__iadd__(1)),
    "large tensor": (
        lambda: torch.zeros(5_000_001),
        lambda s: float(s[2_345_678]),
        lambda s: s.numpy()[2_345_678:2_345_679].__iadd__(1),
    ),
    "end of a large array": (
        lambda: np.zeros(1_000_001),
        lambda s: s[-1],
        lambda s: s[-1:].__iadd__(1),
    ),
    "reversed array": (lambda: np.zeros(9)[::-2], lambda s: s[-1], lambda s: s[-1:].__iadd__(1)),
    "column": (lambda: np.zeros((9, 99))[:, 7], lambda s: s[-1], lambda s: s[-1:].__iadd__(1)),
    "object array": (
        lambda: np.array(["a"] * 50_000, object),
        lambda s: s[-1],
        lambda s: s.__setitem__(-1, s[-1] + "b"),
    ),
    "bytearray": (lambda: bytearray(3), len, lambda s: s.append(1)),
    "weights": (
        lambda: torch.nn.Linear(1, 1).requires_grad_(False),
        lambda s: float(s.bias),
        lambda s: s.bias.add_(1),
    ),
    "spawned seeds": (
        lambda: np.random.default_rng(1),
        lambda s: s.bit_generator.seed_seq.n_children_spawned,
        lambda s: s.spawn(1),
    ),
    "frompyfunc": (
        lambda: np.frompyfunc(lambda step, total=np.zeros(1): total.__iadd__(step)[0], 1, 1),  # noqa: B008
        lambda s: s(0),
        lambda s: s(1),
    ),
    "itemgetter": (
        lambda: operator.itemgetter(np.zeros(1, int)),
        lambda s: s(np.arange(99)),
        lambda s: s.__reduce__()[1][0].__iadd__(1),
    ),
    "thread": (
        threading.Thread,
        lambda s: getattr(s, "count", 0),
        lambda s: setattr(s, "count", getattr(s, "count", 0) + 1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STATE, *BUFFERS])
def test_a_change_in_the_parent_is_seen(name):
    assert "changed" in changed_in_parent(*{**STATE, **BUFFERS}[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STATE, *BUFFERS])
def test_a_change_in_a_worker_is_gone(name):
    changed_in_worker(*{**STATE, **BUFFERS}[name], KEPT if name in STATE else SPARES)


def test_a_relative_import_that_cannot_work_is_left_to_its_code(tmp_path, monkeypatch):
    (tmp_path / "copied").mkdir()
    (tmp_path / "copied" / "__init__.py").write_text(
        "def sample(index):\n    try:\n        from ...far import scale\n"
        "    except ImportError:\n        scale = 2\n    return index * scale\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import copied

    three_epochs(lambda: (copied.sample, nothing), KEPT)


def test_a_class_whose_attributes_raise_cannot_be_compared():
    class Registry(type):
        def __getattr__(cls, name):
            raise KeyError(name)

    held = Registry("Settings", (), {"rate": 2})()
    assert "KeyError" in three_epochs(lambda: ((lambda index: held.rate), nothing), UNSEEN)


def test_the_refresh_names_the_attribute():
    dataset = Calls(own_pid)
    dataset.settings = Settings()
    with fastloader.DataLoader(dataset, num_workers=1) as loader:
        first = pids_of(loader)
        dataset.settings.rate = 0.0 + 0.0  # Equal, so no reason.
        assert pids_of(loader) == first
        dataset.settings.rate = 0.5
        assert pids_of(loader) != first
        assert loader.stats().refreshes == {"dataset.settings.rate changed": 1}


def read_level(index):
    return LEVEL


def read_config_by_name(index):
    return getattr(reuse_config, "sca" + "le")


def import_config(index):
    from reuse_config import scale

    return scale


def with_default(index, table={}):  # noqa: B006
    return len(table)


@torch.no_grad()
def decorated(index):
    return LEVEL


class WithClassState(Dataset):
    factor = 1

    def __call__(self, index):
        return self.factor + self.more()

    def more(self):
        return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "change"),
    [
        (read_level, lambda patch: patch.setitem(globals(), "LEVEL", 5)),
        (decorated, lambda patch: patch.setitem(globals(), "LEVEL", 5)),
        (lambda i: [LEVEL for _ in "a"], lambda patch: patch.setitem(globals(), "LEVEL", 5)),
        (lambda i: abs(-i), lambda patch: patch.setitem(globals(), "abs", str)),
        (read_config_by_name, lambda patch: patch.setattr(reuse_config, "scale", 5)),
        (import_config, lambda patch: patch.setattr(reuse_config, "scale", 5)),
        (with_default, lambda patch: patch.setitem(with_default.__defaults__[0], 1, 1)),
        (WithClassState(), lambda patch: patch.setattr(WithClassState, "factor", 5)),
        (WithClassState(), lambda patch: patch.setattr(WithClassState, "more", lambda self: 5)),
        (lambda i: np.square(i), lambda patch: patch.setattr(np, "square", np.negative)),
        (lambda i: os.environ.get("MODE", ""), lambda patch: patch.setenv("MODE", "test")),
        (lambda i: os.getcwd(), lambda patch: patch.chdir("/")),
    ],
)
def test_what_the_code_names_is_seen(function, change):
    @contextlib.contextmanager
    def changed():
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            yield

    three_epochs(lambda: (function, changed), CHANGED)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.float64),
        lambda: np.errstate(divide="ignore"),
    ],
)
def test_modes_around_a_later_pass_are_seen(mode):
    def sample(index):
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return product.requires_grad, str(product.dtype), np.geterr()["divide"]

    three_epochs(lambda: (sample, mode), CHANGED)


def count_in_global(index):
    global LEVEL
    LEVEL += 1
    SEEN.append(index)
    return LEVEL, len(SEEN), RNG.random()


class CountsInClass:
    def __call__(self, index):
        type(self).calls = getattr(type(self), "calls", 0) + 1
        return self.calls


def change_default_dtype(index):
    before = str(torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)
    return before


def count_in_environment(index):
    os.environ["COUNT"] = os.environ.get("COUNT", "") + "x"
    return os.environ["COUNT"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize(
    "function", [count_in_global, CountsInClass(), count_in_environment, change_default_dtype]
)
def test_what_a_worker_leaves_in_globals_is_gone(function, method):
    three_epochs(lambda: (function, nothing), KEPT, multiprocessing_context=method)


def take_ticket(index):
    return next(TICKETS)


def leave_a_thread(index):
    threading.Thread(target=linger, daemon=True).start()
    return index


def linger():
    time.sleep(30)


def change_error_state(index):
    return np.seterr(divide="ignore")["divide"]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("function", [take_ticket, leave_a_thread, change_error_state])
def test_workers_that_cannot_be_restored_are_replaced(function, method):
    three_epochs(lambda: (function, nothing), SPARES, multiprocessing_context=method)


@functools.lru_cache
def read_cached(path):
    return path.read_text()


def sample_cached(path, index):
    return read_cached(path)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_cache_over_a_rewritten_file_is_cleared(tmp_path, method):
    def case():
        path = tmp_path / "value"
        path.write_text("old")
        return functools.partial(sample_cached, path), lambda: (path.write_text("new"), None)[1]

    three_epochs(case, KEPT, multiprocessing_context=method)


def test_so_is_a_cache_in_a_librarys_globals(tmp_path):
    def case():
        path = tmp_path / "value"
        path.write_text("old")
        return (lambda i: linecache.getline(str(path), 1)), lambda: (path.write_text("new"), None)[
            1
        ]

    three_epochs(case, KEPT)


def first_pixel(path, index):
    try:
        with Image.open(path) as image:
            return image.convert("L").getpixel((0, 0))
    except (OSError, Image.DecompressionBombError) as error:
        return type(error).__name__


def tolerate_truncation(path, index):
    pixel = first_pixel(path, index)
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    return str(pixel)


@pytest.mark.parametrize(
    ("function", "setting", "ways"),
    [
        (first_pixel, None, KEPT),
        (tolerate_truncation, None, KEPT),
        (first_pixel, (Image, "MAX_IMAGE_PIXELS", 10), CHANGED),
        (first_pixel, (ImageFile, "LOAD_TRUNCATED_IMAGES", True), CHANGED),
    ],
)
def test_pillow_keeps_workers_until_its_settings_change(tmp_path, function, setting, ways):
    path = tmp_path / "cut.png"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.MonkeyPatch.context() as patch:

        def case():
            patch.undo()
            return functools.partial(function, path), lambda: setting and patch.setattr(*setting)

        three_epochs(case, ways)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda i: __import__("reuse_config").scale, "uses __import__"),
        (lambda i: pydoc.locate("reuse_config.scale"), "pydoc.safeimport uses"),
        (functools.partial(lambda big, i: big[i], np.zeros(2**29)), "too large"),
        (lambda i: len(Dataset.__subclasses__()) > 0, "uses __subclasses__"),
        (functools.partial(lambda items, i: i, iter([1])), "cannot be seen"),
    ],
)
def test_what_cannot_be_compared_says_so(function, reason):
    assert reason in three_epochs(lambda: (function, nothing), UNSEEN)


@pytest.mark.parametrize(
    ("workers", "parent_gib", "is_kept"), [(2, 0, False), (4, 0, True), (2, 4, True)]
)
def test_more_workers_or_a_larger_parent_afford_a_longer_comparison(
    monkeypatch, workers, parent_gib, is_kept
):
    monkeypatch.setattr(resources, "anonymous_bytes", lambda pid: parent_gib << 30)
    dataset = Calls(own_pid)
    dataset.table = np.zeros(600_000_000, np.uint8)
    with fastloader.DataLoader(dataset, num_workers=workers) as loader:
        assert (pids_of(loader) == pids_of(loader)) == is_kept
        assert is_kept or loader.stats().refreshes == {"dataset.table is too large to compare": 1}


@pytest.mark.slow
def test_costly_comparisons_that_keep_failing_are_tried_less_often_and_then_again(monkeypatch):
    taken, take = [], comparison.take_snapshot
    monkeypatch.setattr(resources, "anonymous_bytes", lambda pid: 0)
    monkeypatch.setattr(
        comparison,
        "take_snapshot",
        lambda *a: (taken.append(bool(a[0]) and not a[1].is_lenient), take(*a))[1],
    )
    dataset = Calls(lambda index: (get_worker_info().dataset.epoch, own_pid(0)), 1)
    dataset.table = np.zeros(200_000_000, np.uint8)
    with fastloader.DataLoader(dataset, None, num_workers=1) as loader:
        for dataset.epoch in range(10):
            assert next(iter(loader))[0] == dataset.epoch
        assert taken.count(True) <= 6
        pids = [next(iter(loader))[1] for _ in range(20)]
        assert pids[-1] == pids[-2]


def test_what_the_users_patch_of_a_librarys_class_names_is_seen(monkeypatch):
    monkeypatch.setattr(torch.nn.Identity, "forward", lambda self, index: LEVEL)

    def case():
        monkeypatch.setitem(globals(), "LEVEL", 0)
        return torch.nn.Identity(), lambda: monkeypatch.setitem(globals(), "LEVEL", 5)

    assert "LEVEL changed" in three_epochs(case, CHANGED)


class Ordinary(Dataset):
    def __init__(self, folder):
        self.paths = [folder / f"{index}.png" for index in range(1000)]
        self.log = logging.getLogger("ordinary")
        self.lock = threading.Lock()
        self.augment = torch.nn.Sequential(torch.nn.Dropout(0.5))
        self.inner = Subset(TensorDataset(torch.arange(40.0).reshape(10, 4)), range(6))

    def __len__(self):
        return len(self.inner)

    @functools.cached_property
    def names(self):
        return [path.name for path in self.paths]

    def __getitem__(self, index):
        self.log.debug("sample %s", index)
        with self.lock:
            noise = np.concatenate([np.random.rand(2), [random.gauss(0, 1)]])
        return self.augment(self.inner[index][0]), self.names[index], noise


def test_an_ordinary_dataset_keeps_its_workers(tmp_path):
    def program(make_loader):
        global LEVEL
        loader, epochs = make_loader(Ordinary(tmp_path), 2, True, num_workers=2), []
        for LEVEL in (1, 2, 0):  # noqa: B007 - a global that the dataset does not name
            epochs.append(list(loader))
        return epochs

    with same_as_torch(program) as loader:
        assert loader.stats().worker_starts == 1, loader.stats().refreshes


def read_shared(value, tensor, index):
    with value.get_lock():
        return value.value, int(tensor[0])


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_shared_state_keeps_workers(method):
    def case():
        value = multiprocessing.get_context(method).Value("i", 0)
        tensor = torch.zeros(1).share_memory_()

        def change():
            value.value = tensor[0] = 7

        return functools.partial(read_shared, value, tensor), change

    three_epochs(case, KEPT, multiprocessing_context=method)


def append_at_exit(path, worker):
    multiprocessing.util.Finalize(None, append, (path,), exitpriority=1)


def append_at_interpreter_exit(path, worker):
    atexit.register(append, path)


def append(path):
    with open(path, "a") as file:
        file.write("x")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "register"),
    [
        ("fork", append_at_exit),
        ("forkserver", append_at_exit),
        ("spawn", append_at_interpreter_exit),
    ],
)
def test_exit_hooks_have_run_when_a_pass_ends(tmp_path, method, register):
    path = tmp_path / "marks"
    options = {
        "worker_init_fn": functools.partial(register, path),
        "multiprocessing_context": method,
    }
    with fastloader.DataLoader(range(4), num_workers=2, **options) as loader:
        list(loader)
        assert path.read_text() == "xx"


def test_a_forked_worker_runs_atexit_hooks_if_torchs_does(tmp_path):
    marks = []
    atexit.register(parents := functools.partial(append, tmp_path / "the parent's"))
    for kind in (torch.utils.data.DataLoader, fastloader.DataLoader):
        (path := tmp_path / kind.__module__).touch()
        init = functools.partial(append_at_interpreter_exit, path)
        list(kind(range(4), num_workers=2, worker_init_fn=init))
        marks.append(path.read_text())
    atexit.unregister(parents)
    assert marks[0] == marks[1] and not (tmp_path / "the parent's").exists()


def test_idle_workers_hold_no_pipe_of_the_parents():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat,
        fastloader.DataLoader(Calls(own_pid), num_workers=2) as loader,
    ):
        first = pids_of(loader)
        assert cat.communicate(b"all", timeout=20)[0] == b"all"
        assert pids_of(loader) == first


def test_a_log_file_keeps_working_in_kept_workers(tmp_path):
    log, handler = logging.getLogger("kept"), logging.FileHandler(tmp_path / "log")
    log.addHandler(handler)
    dataset = Calls(lambda index: log.error("line") or 0, 4)
    with fastloader.DataLoader(dataset, num_workers=2) as loader:
        for _ in range(3):
            list(loader)
        assert loader.stats().worker_starts == 1
    log.removeHandler(handler)
    handler.close()
    assert (tmp_path / "log").read_text() == "line\n" * 12


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_reuse_workers_false_ends_workers_with_the_pass(method):
    options = {"num_workers": 2, "multiprocessing_context": method, "reuse_workers": False}
    loader = fastloader.DataLoader(Calls(own_pid), **options)
    first = pids_of(loader)
    assert not any(map(is_running, first))
    assert not first & pids_of(loader)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_start_makes_the_workers_of_the_first_pass_and_draws_nothing(method):
    with fastloader.DataLoader(
        Calls(own_pid), num_workers=2, multiprocessing_context=method
    ) as loader:
        state = torch.get_rng_state()
        loader.start().start()
        assert torch.equal(state, torch.get_rng_state())
        started = {child.pid for child in psutil.Process().children(recursive=True)}
        assert pids_of(loader) <= started
        assert loader.stats().worker_starts == 1


def test_a_change_after_start_is_seen():
    dataset = Calls(lambda index: get_worker_info().dataset.length, 2)
    with fastloader.DataLoader(dataset, batch_size=None, num_workers=1) as loader:
        loader.start()
        dataset.length = 3
        assert list(loader) == [3, 3, 3]


@pytest.mark.parametrize(("method", "pools"), [("fork", 2), ("forkserver", 1)])
def test_an_unread_iterator_left_alive_costs_no_start_each_epoch(method, pools):
    with fastloader.DataLoader(
        Calls(own_pid, 20), num_workers=2, multiprocessing_context=method
    ) as loader:
        pids, iterator = set(), None
        for _ in range(4):
            iterator = iter(loader)
            pids |= pids_of(iterator)
            iterator = iter(loader)
        assert loader.stats().worker_starts == pools


def test_the_lease_ends_with_the_last_batch():
    with fastloader.DataLoader(Calls(own_pid, 4), num_workers=2) as loader:
        unfinished = iter(loader)
        first = {int(next(unfinished)) for _ in range(4)}
        assert pids_of(loader) == first


def test_idle_forks_exit_and_come_back(monkeypatch):
    monkeypatch.setattr(forked_host.ForkedHost, "idle_limit_s", 0.05)
    with fastloader.DataLoader(Calls(own_pid), num_workers=2) as loader:
        first = pids_of(loader)
        assert eventually(lambda: not any(map(is_running, first)))
        assert len(pids_of(loader) - first) == 2


def test_persistent_workers_do_not_warn_of_a_change_in_shared_memory(recwarn):
    epoch = np.frombuffer(multiprocessing.RawArray("i", 1), "i4")
    dataset = Calls(functools.partial(np.add, epoch))
    with fastloader.DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        for epoch[0] in range(3):
            assert next(iter(loader)).item() == epoch[0]
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_persistent_workers_warn_once_of_a_change_they_cannot_see(recwarn):
    dataset = Calls(own_pid)
    dataset.epoch, dataset.large = 0, list(range(100_000))
    with fastloader.DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        for dataset.epoch in (0, 0, 1, 2):
            list(loader)
            texts = [str(warning.message) for warning in recwarn if warning.category is UserWarning]
            assert len(texts) == bool(dataset.epoch)
    assert texts[0].startswith("dataset.epoch has changed")
