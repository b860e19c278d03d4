"""A project of the user's, imported by spawned workers. torch imports it anew for each pass."""

import importlib
import os
import sys

import h5py
import pytest
from loader_kit import METHODS, SPAWN, run_script
from reuse_kit import KEPT, SPARES, ways_of

import fastloader

pytestmark = pytest.mark.slow

SAMPLES = "class Samples(Base):\n  __len__ = lambda _: 2\n  __getitem__ = lambda _, i: sample()\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Modules are found there, and forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "datasets", raising=False)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write_project(folder, source):
    (folder / "project.py").write_text(f"Base = object\n{source}\n{SAMPLES}")
    importlib.invalidate_caches()


def write_value(folder, value):
    (folder / "value").write_text(str(value))
    (folder / f"{value}.shard").touch()
    with h5py.File(folder / "new.h5", "w") as file:
        file["x"] = value
    os.replace(folder / "new.h5", folder / "value.h5")


def run_project(folder, source, method=SPAWN, workers=2, **options):
    """Three epochs of `project.Samples`, before each of which the files change, and their ways."""
    write_project(folder, source)
    write_value(folder, 0)
    dataset, epochs = importlib.import_module("project").Samples(), []
    options |= {"num_workers": workers, "multiprocessing_context": method}
    with fastloader.DataLoader(dataset, None, **options) as loader:
        for epoch in range(3):
            write_value(folder, epoch)
            epochs.append(list(loader))
    return epochs, " ".join(ways_of(loader)[1:])


DRAWN = {
    "a number": "import random\nSALT = random.random()",
    "in a dict": "import random\nCONFIG = {'seed': random.random()}\nSALT = CONFIG['seed']",
    "from NumPy": "import numpy as np\nSALT = np.random.rand()",
    "from torch": "import torch\nSALT = float(torch.rand(()))",
    "before seeding": "import random\nSALT = random.random()\nrandom.seed(0)",
    "after seeding from entropy": "import numpy as np\nnp.random.seed()\nSALT = np.random.rand()",
    "from a Generator": "import numpy as np\nSALT = np.random.default_rng().random()",
    "from a RandomState": "import numpy as np\nSALT = np.random.RandomState().rand()",
    "from a Random": "import random\nSALT = random.Random().random()",
    "torch's seed": "import torch\nSALT = torch.Generator().seed()",
    "the clock": "import time\nSALT = time.time_ns()",
    "the date": "import datetime\nSALT = str(datetime.datetime.now())",
    "the clock, from C": "import time\nSALT = next(iter(time.time_ns, None))",
    "the pid": "import os\nSALT = os.getpid()",
    "a uuid": "import uuid\nSALT = uuid.uuid4().hex",
}


@pytest.mark.parametrize("name", DRAWN)
def test_a_value_that_each_import_draws_is_drawn_again(folder, name):
    epochs, ways = run_project(folder, f"{DRAWN[name]}\nsample = lambda: SALT", workers=1)
    assert ways == SPARES
    # A fork server gives each of its children the same state of these two, under torch too.
    if SPAWN == "spawn" or name not in ("from NumPy", "from torch"):
        assert len({value for epoch in epochs for value in epoch}) == 3


GENERATORS = """
import random, numpy as np, torch
generators = [np.random.default_rng({0}), random.Random({0})]
own = torch.Generator()
own.manual_seed({0}) if {0} else own.seed()
def sample():
    return [each.random() for each in generators] + [torch.rand((), generator=own).item()]
"""


@pytest.mark.parametrize("reuse_workers", [True, "always"])
def test_a_modules_generator_has_new_entropy_unless_it_was_seeded(folder, reuse_workers):
    epochs, ways = run_project(folder, GENERATORS.format(None), reuse_workers=reuse_workers)
    assert len({number for epoch in epochs for sample in epoch for number in sample}) == 18
    assert ways == SPARES


SEEDED = """
import argparse, dataclasses, logging, os, pathlib, random, warnings, numpy as np, torch
random.seed(1), np.random.seed(1), torch.manual_seed(1), torch.cuda.manual_seed_all(1)
TABLE = [random.random(), np.random.rand(), float(torch.nn.Linear(1, 1).bias.detach())]
ROOT, LOG = pathlib.Path(__file__).resolve().parent, logging.getLogger(__name__)
os.environ.setdefault("PROJECT_MODE", "fast")
warnings.filterwarnings("ignore", "of no interest")
@dataclasses.dataclass
class Options:
    rate: float = 0.5
"""


def test_an_import_that_always_gives_the_same_is_not_run_again(folder, monkeypatch):
    monkeypatch.setenv("PROJECT_MODE", "fast")
    epochs, ways = run_project(folder, SEEDED + GENERATORS.format(1))
    assert epochs == [epochs[0]] * 3 and ways == KEPT


READ = {
    "a file": "VALUE = int(open('value').read())",
    "a folder": "import glob\nVALUE = len(glob.glob('*.shard')) - 1",
    "what exists": "import os\nVALUE = os.path.exists('1.shard') + os.path.exists('2.shard')",
    "in C": "import h5py\nwith h5py.File('value.h5') as file:\n  VALUE = int(file['x'][()])",
    "in another module": "from config import VALUE",
}


@pytest.mark.parametrize("name", READ)
def test_an_import_that_reads_is_run_again(folder, name):
    (folder / "config.py").write_text(READ["a file"])
    source = f"{READ[name]}\nsample = lambda: VALUE"
    assert run_project(folder, source) == ([[0, 0], [1, 1], [2, 2]], SPARES)


def test_but_not_under_the_promise(folder):
    source = f"{READ['a file']}\nsample = lambda: VALUE"
    assert run_project(folder, source, reuse_workers="always") == ([[0, 0]] * 3, KEPT)


def test_an_edited_module_runs_its_new_code(folder):
    write_project(folder, "sample = lambda: 1")
    project = importlib.import_module("project")
    options = {"num_workers": 2, "multiprocessing_context": SPAWN}
    with fastloader.DataLoader(project.Samples(), None, **options) as loader:
        assert list(loader) == list(loader) == [1, 1]
        write_project(folder, "sample = lambda: 222")
        loader.dataset.__class__ = importlib.reload(project).Samples
        assert list(loader) == [222, 222]
        assert loader.stats().pass_starts[-1] == ("new", f"{folder / 'project.py'} changed")


CACHED = """
import functools
@functools.lru_cache
def sample():
    with open("value") as file:
        return int(file.read())
"""
FILLED_WHEN_UNPICKLED = """
TABLE = {}
class Base:
    def __getstate__(self):
        return "anything"
    def __setstate__(self, state):
        with open("value") as file:
            TABLE.setdefault("value", int(file.read()))
sample = lambda: TABLE["value"]
"""


@pytest.mark.parametrize(
    ("source", "method"), [(CACHED, it) for it in METHODS] + [(FILLED_WHEN_UNPICKLED, SPAWN)]
)
def test_what_a_project_remembers_is_forgotten(folder, source, method):
    assert run_project(folder, source, method) == ([[0, 0], [1, 1], [2, 2]], KEPT)


@pytest.mark.parametrize("method", METHODS)
def test_so_is_what_an_installed_package_remembers(folder, monkeypatch, method):
    (folder / "site" / "package-1.dist-info").mkdir(parents=True)
    (folder / "site" / "package.py").write_text(CACHED)
    monkeypatch.syspath_prepend(folder / "site")
    played = run_project(folder, "from package import sample", method)
    assert played == ([[0, 0], [1, 1], [2, 2]], KEPT if method == "fork" else SPARES)


def test_a_project_may_have_a_module_with_a_librarys_name(folder):
    (folder / "datasets.py").write_text(CACHED)
    source = "import datasets\nsample = lambda: datasets.sample()"
    assert run_project(folder, source) == ([[0, 0], [1, 1], [2, 2]], KEPT)


NEVER_RUN = """
import gc, tempfile, utils
class Base:
    def show(self):
        import some_module_for_plots
        gc.disable(), tempfile.mkdtemp(), __import__("os").getpid(), globals(), utils.ctypes.CDLL
sample = lambda: utils.read()
"""


@pytest.mark.parametrize("method", METHODS)
def test_what_never_runs_does_not_matter(folder, method):
    (folder / "utils.py").write_text("import ctypes\nSCALE = 3\ndef read(): return SCALE")
    assert run_project(folder, NEVER_RUN, method) == ([[3, 3]] * 3, KEPT)


@pytest.mark.parametrize("method", METHODS)
def test_a_module_that_only_workers_import_is_imported_again(folder, method):
    (folder / "config.py").write_text(READ["a file"])
    source = "def sample():\n  import config\n  return config.VALUE"
    assert run_project(folder, source, method) == ([[0, 0], [1, 1], [2, 2]], SPARES)


SAVED_AT_EXIT = {
    "a hook": "import atexit\natexit.register(lambda: save(CACHE))",
    "__del__": "class Saver:\n  __del__ = lambda _, save=save, it=CACHE: save(it)\nSAVER = Saver()",
}
SAVING = """
import os
CACHE, SAVER = dict(), None
def save(cache, open=os.open, write=os.write, flags=os.O_CREAT | os.O_WRONLY | os.O_APPEND):
    write(open("saved", flags), f"{{cache}}\\n".encode())
{}
class Samples:
    __len__ = lambda _: 2
    __getitem__ = lambda _, index: (SAVER, CACHE.setdefault(index, index))[1]
"""
SAVING_SCRIPT = """
    import os, saving
    if __name__ == "__main__":
        import torch, fastloader
        for kind in [{}]:
            options = dict(num_workers=1, multiprocessing_context="spawn")
            loader = kind.DataLoader(saving.Samples(), **options)
            list(loader), list(loader)
            with open("saved") as file:
                print(file.read().splitlines())
            os.remove("saved")
"""


@pytest.mark.parametrize("name", SAVED_AT_EXIT)
def test_what_a_module_saves_at_exit_is_the_workers_real_state(tmp_path, name):
    (tmp_path / "saving.py").write_text(SAVING.format(SAVED_AT_EXIT[name]))
    # Python does not promise to run a __del__ at exit, and in torch's workers it does not.
    kinds = ["fastloader"] if name == "__del__" else ["torch.utils.data", "fastloader"]
    printed = run_script(tmp_path, SAVING_SCRIPT.format(", ".join(kinds)), fresh=True)
    assert printed.splitlines() == [str(["{0: 0, 1: 1}"] * 2)] * len(kinds)
