"""Files are read ahead on a real mount with latency, and nowhere else."""

import builtins
import contextlib
import inspect
import os
import pickle
import struct
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from drive_kit import counts_of, slow_drive
from loader_kit import SPAWN, StockLoader, describe, eventually, same_as_torch, unwatched
from torch.utils.data import ConcatDataset, Subset

import fastloader

pytestmark = pytest.mark.posix

FILES, BATCH, NAME = 64, 16, "slow drive"
REAL_OPEN = open


@pytest.fixture
def folder(tmp_path):
    for number in range(FILES):
        (group := tmp_path / "abc"[number % 3]).mkdir(exist_ok=True)
        np.save(group / f"{number:04}.npy", np.full(5, number))
        (group / f"{number:04}.txt").write_text(f"caption {number}")
    return tmp_path


@pytest.fixture
def drive(folder):
    with slow_drive(folder, 5) as mounted:
        yield mounted


@pytest.fixture(autouse=True)
def as_in_a_new_program():
    from fastloader.shortcuts.drives import shortcut

    shortcut._unaided_s.clear()


class Listed:
    def __init__(self, root, count=FILES):
        self.paths = [f"{root}/{'abc'[n % 3]}/{n:04}.npy" for n in range(count)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index])


class Joined:
    """Its label, and its index, stand in many a path by chance."""

    def __init__(self, root):
        self.root = Path(root)
        self.items = [{"label": n % 2, "name": f"{'abc'[n % 3]}/{n:04}.txt"} for n in range(FILES)]

    def __len__(self):
        return FILES

    def __getitem__(self, index):
        return (self.root / self.items[index]["name"]).read_text(), self.items[index]["label"]


class Tabled:
    def __init__(self, root):
        numbers = np.random.default_rng(0).permutation(FILES)
        columns = {"id": numbers, "group": ["abc"[n % 3] for n in numbers], "score": numbers / 2}
        self.root = f"{root}/a/../b/../c/.."  # Every group stands in the path by chance.
        self.frame = pytest.importorskip("pandas").DataFrame(columns, index=numbers)

    def __len__(self):
        return FILES

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        return np.load(os.path.join(self.root, row["group"], f"{row['id']:04}.npy"))


def _blocks(file):
    return os.get_blocking(file.fileno())


class Captioned(Listed):
    def __getitem__(self, index):
        with open(self.paths[index].replace(".npy", ".txt")) as file:
            facts = (
                file.name[-8:],
                file.mode,
                unwatched(partial(_blocks, file)),
                type(file).__name__,
            )
            return super().__getitem__(index), file.read(), facts


class Transformed:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index] * 2


def nested(root):
    halves = [Subset(Listed(root), range(first, FILES, 2)) for first in range(2)]
    return Transformed(Subset(ConcatDataset(halves), np.arange(FILES)[::-1]))


def outcomes(loader):
    found, batches = [], iter(loader)
    for _ in range(len(loader)):
        try:
            found.append(describe(next(batches)))
        except (OSError, EOFError) as error:
            found.append((type(error).__name__, "0041.npy" in str(error)))
    assert not [*batches]  # Left to the collector, torch takes 5 seconds a worker.
    return found


def compared(kind, folder, drive, epochs=2, **options):
    """torch reads the folder itself, which is quicker. Returns our loader."""

    def program(make):
        dataset = kind(folder if make is StockLoader else drive)
        loader = make(
            dataset, **{"batch_size": BATCH, "shuffle": True, "num_workers": 1, **options}
        )
        return [outcomes(loader) for _ in range(epochs)]

    return same_as_torch(program)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in (Listed, Joined, Tabled, Captioned, nested)),
        (Listed, {"num_workers": 2, "persistent_workers": True}),
        (Listed, {"multiprocessing_context": SPAWN}),
    ],
)
# pandas names pytest's list of warnings, so one more in that list would be a change.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_files_are_opened_ahead_once_each_and_workers_are_kept(kind, options, folder, drive):
    with compared(kind, folder, drive, **options) as loader:
        stats = loader.stats()
        assert stats.shortcuts[NAME] == "used" and not stats.refreshes, stats.refreshes
        assert eventually(lambda: counts_of(drive).open_now == 0)
    counts, files = counts_of(drive), 2 * FILES * (2 if kind is Captioned else 1)
    assert counts.most_at_once > 2
    # Whenever it learns of another file of each sample, it begins its batch again.
    assert files <= counts.opens <= files + (4 * BATCH if kind in (Captioned, nested) else 0)


@pytest.mark.parametrize(("checked_one_in", "most_checks"), [(200, 2), (8, 5)])
def test_with_a_cache_only_the_files_of_samples_that_it_lacks_are_opened(
    folder, drive, monkeypatch, checked_one_in, most_checks
):
    monkeypatch.setattr("fastloader.shortcuts.keeping.keeper._CHECKED_ONE_IN", checked_one_in)
    dataset, cache = Listed(drive), fastloader.Cache("64MiB")
    half = Subset(dataset, range(0, FILES, 2))
    assert len([*fastloader.DataLoader(half, BATCH, num_workers=1, cache=cache)]) == 2
    before = counts_of(drive).opens
    with fastloader.DataLoader(dataset, BATCH, num_workers=1, cache=cache) as loader:
        assert describe([*loader]) == describe([*StockLoader(Listed(folder), BATCH)])
        stats = loader.stats()
    assert (stats.shortcuts[NAME], stats.cache_hits) == ("used", FILES // 2)
    assert counts_of(drive).opens - before <= FILES // 2 + most_checks


class Misleading(Listed):
    """For the first samples, a column that it does not use has the very same paths."""

    def __init__(self, root):
        paths = Listed(root).paths
        self.decoys, self.paths = paths[:8] + paths[:7:-1], paths


def test_a_wrong_guess_is_dropped(folder, drive):
    with compared(Misleading, folder, drive, epochs=1, shuffle=False, batch_size=4) as loader:
        assert loader.stats().shortcuts[NAME] == "used"
    assert counts_of(drive).opens <= FILES + 5 * 4


@pytest.mark.parametrize("fault", ["missing", "empty", "folder"])
def test_an_error_comes_at_its_sample(fault, folder, drive):
    (path := folder / "c/0041.npy").unlink()
    {"missing": int, "empty": path.touch, "folder": path.mkdir}[fault]()
    with compared(Listed, folder, drive, epochs=1, shuffle=False) as loader:
        assert loader.stats().shortcuts[NAME] == "used"


class Replacing(Listed):
    """A sample puts another file in the place of the next one's, which is open by then."""

    def __getitem__(self, index):
        if index == 50:
            time.sleep(0.05)
            os.replace(self.paths[0], self.paths[51])
        return super().__getitem__(index)


def test_a_file_that_is_replaced_after_it_was_opened_ahead_is_read_anew(drive):
    with fastloader.DataLoader(Replacing(drive), BATCH, num_workers=1) as loader:
        assert np.concatenate([*loader])[50:53, 0].tolist() == [50, 0, 52]
        assert loader.stats().shortcuts[NAME] == "used"


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"worker_mode": "thread", "num_workers": 1}, {"num_workers": 1}]
)
def test_a_drive_that_is_slow_to_read_is_read_ahead_in_any_lane(options, folder):
    threads = psutil.Process().num_threads()
    with slow_drive(folder, 5, "reads") as drive:
        with fastloader.DataLoader(Joined(drive), BATCH, **options) as loader:
            assert describe([*loader]) == describe([*StockLoader(Joined(folder), BATCH)])
            assert loader.stats().shortcuts[NAME] == "used"
        assert eventually(lambda: counts_of(drive).open_now == 0)
    assert builtins.open is REAL_OPEN
    assert options["num_workers"] or psutil.Process().num_threads() <= threads


class Hashed(Listed):
    def __init__(self, root):
        self.root = str(root)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        number = 63 - index
        return np.load(f"{self.root}/{'abc'[number % 3]}/{number:04}.npy")


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (Hashed, {}, "no list or table of the dataset leads to paths like"),
        (lambda root: Listed(root, 8), {"batch_size": 1}, "a batch has one sample"),
        (
            Listed,
            {"num_workers": 0, "batch_size": 8},
            "the drive has no cache, and the files are not",
        ),
    ],
)
def test_it_says_why_it_cannot_help(kind, options, reason, folder, drive):
    with compared(kind, folder, drive, epochs=1, **options) as loader:
        assert loader.stats().shortcuts[NAME].startswith("not used")
        assert reason in loader.stats().shortcuts[NAME]
    assert counts_of(drive).opens <= len(loader.dataset) + 3 * 8


class Looking(Listed):
    def __getitem__(self, index):
        return super().__getitem__(index), type(open).__name__


def test_a_fast_drive_is_left_alone(folder):
    with compared(Looking, folder, folder) as loader:
        assert NAME not in loader.stats().shortcuts


class Sleeping(Listed):
    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)


def test_a_wait_for_something_else_is_not_blamed_on_the_drive(folder):
    with compared(Sleeping, folder, folder) as loader:
        assert NAME not in loader.stats().shortcuts and loader.stats().worker_starts == 1


class Keeping(Sleeping):
    def __init__(self, root):
        super().__init__(root)
        self.opener = open

    def __getitem__(self, index):
        class Reader:
            opener = open  # A function in its place would become a method.

        with Reader().opener(self.paths[index], mode="rb") as file:
            size = len(file.read())
        facts = repr(open), inspect.isbuiltin(open), os.open in os.supports_dir_fd
        is_kept = open is self.opener is pickle.loads(pickle.dumps(self.opener))
        return super().__getitem__(index), size, facts, is_kept


def test_open_stays_the_object_that_it_was(folder):
    compared(Keeping, folder, folder, epochs=1).close()


class Holding(Listed):
    def __init__(self, root):
        super().__init__(root)
        self.opener = open

    def __getitem__(self, index):
        for turn in range(100):  # The interpreter gives a hot call a quicker way to its function.
            with self.opener(self.paths[index] if turn == 99 else os.devnull, "rb") as file:
                content = file.read()
        return content


def test_an_open_that_was_kept_from_before_is_handed_its_files_too(folder, drive):
    with compared(Holding, folder, drive, epochs=1) as loader:
        assert loader.stats().shortcuts[NAME] == "used" and counts_of(drive).opens == FILES


class Asking(Listed):
    """It asks a server, and leaves the files that it names to others."""

    def __getitem__(self, index):
        time.sleep(0.001)
        return index


@pytest.mark.skipif(sys.platform != "linux", reason="asks for a lock in Linux's own way")
def test_a_lock_on_a_guessed_file_stays(folder):
    import fcntl

    dataset = Asking(folder)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(path, "r+b")) for path in dataset.paths]
        for file in files:
            fcntl.lockf(file, fcntl.LOCK_EX)  # As SQLite's, it ends with any close of the file.
        assert len([*fastloader.DataLoader(dataset, 8)]) == 8
        question = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        answers = [fcntl.fcntl(file, fcntl.F_OFD_GETLK, question) for file in files]
    assert {struct.unpack_from("h", answer)[0] for answer in answers} == {fcntl.F_WRLCK}


def test_it_can_be_switched_off(drive):
    with fastloader.DataLoader(Listed(drive, 24), 8, num_workers=1, shortcuts=False) as loader:
        assert len([*loader]) == 3 and counts_of(drive)[:2] == (24, 1)
