"""Random programs whose state a kept worker could get wrong, for the differential test.

A program is a module. It keeps some counters in random places, and lets random parties change them.
"""

import contextlib
import importlib
import sys
import textwrap
from typing import NamedTuple

from loader_kit import seed_all

EPOCHS, LENGTH = 4, 4


class Place(NamedTuple):
    """Where a counter lives. In its code, `@` makes a name its own, and `self` is the dataset."""

    setup: str
    read: str
    change: str
    undo: str = "pass"  # For what would outlast the module.
    is_plain: bool = False  # A worker can put it back.


PLACES = {
    "attribute": Place("Samples.a@ = 0", "self.a@", "self.a@ += 1", is_plain=True),
    "global": Place("g@ = 0", "g@", "global g@; g@ += 1", is_plain=True),
    "class": Place("class C@: n = 0", "C@.n", "C@.n += 1", is_plain=True),
    "closure": Place(
        "def make@(n=0):\n def step(by):\n  nonlocal n; n += by; return n\n return step\n"
        "step@ = make@()",
        "step@(0)",
        "step@(1)",
        is_plain=True,
    ),
    "default": Place("def d@(x=[]): return x", "len(d@())", "d@().append(1)", is_plain=True),
    "function": Place("def f@(): pass", "getattr(f@, 'n', 0)", "f@.n = getattr(f@, 'n', 0) + 1"),
    "cache": Place(
        "seen@ = functools.lru_cache(9)(lambda: [])", "len(seen@())", "seen@().append(1)"
    ),
    "array": Place("v@ = np.zeros(3)", "v@[1]", "v@[1] += 1"),
    "thread-local": Place("t@ = threading.local(); t@.n = 0", "t@.n", "t@.n += 1", is_plain=True),
    "context": Place(
        "c@ = contextvars.ContextVar('c', default=0)", "c@.get()", "c@.set(c@.get() + 1)"
    ),
    "by string": Place("s@ = 0", "globals()['s' + '@']", "globals()['s' + '@'] += 1"),
    "by eval": Place("e@ = 0", "eval('e@')", "exec('e@ += 1', globals())"),
    "by pickle": Place(
        "class P@: n = 0\np@ = pickle.dumps(P@(), 0)",
        "pickle.loads(p@).n",
        "type(pickle.loads(p@)).n += 1",
    ),
    "a module as a value": Place(
        "def m@():\n import hostile_program as module\n return module\nn@ = 0",
        "getattr(m@(), 'n' + '@')",
        "setattr(m@(), 'n' + '@', getattr(m@(), 'n' + '@') + 1)",
    ),
    "a logger's parent": Place(
        "log@ = logging.getLogger('hostile@.inner'); logging.getLogger('hostile@').setLevel(1)",
        "log@.getEffectiveLevel()",
        "logging.getLogger('hostile@').setLevel(log@.getEffectiveLevel() + 1)",
    ),
    "a lock": Place("l@ = threading.Lock()", "l@.locked()", "l@.acquire(blocking=False)"),
    "a library's global": Place("", "library.read('@')", "library.change('@')"),
    "a library's function": Place(
        "real@ = np.fix",
        "np.fix(0.0)",
        "np.fix = lambda x, inner=np.fix: inner(x) + 1",
        "np.fix = real@",
    ),
    "a library's class": Place(
        "",
        "getattr(torch.nn.Flatten, 'n@', 0)",
        "torch.nn.Flatten.n@ = getattr(torch.nn.Flatten, 'n@', 0) + 1",
        "torch.nn.Flatten.n@ = 0; del torch.nn.Flatten.n@",
    ),
    "a library's option": Place(
        "",
        "len(str(np.array([1 / 3])))",
        "np.set_printoptions(precision=np.get_printoptions()['precision'] % 12 + 1)",
        "np.set_printoptions(precision=8)",
    ),
    "environment": Place(
        "",
        "len(os.environ.get('HOSTILE@', ''))",
        "os.environ['HOSTILE@'] = os.environ.get('HOSTILE@', '') + 'x'",
        "os.environ.pop('HOSTILE@', None)",
    ),
    # Workers run side by side, so they write to one file and read another.
    "file": Place(
        "append('read@', '')",
        "len((FOLDER / 'read@').read_text())",
        "append('written@' if multiprocessing.current_process().name != 'MainProcess' "
        "else 'read@', 'x')",
    ),
    "a limit in C": Place(
        "",
        "csv.field_size_limit()",
        "csv.field_size_limit(csv.field_size_limit() + 1)",
        "csv.field_size_limit(131072)",
    ),
    "a flag in C": Place(
        "",
        "torch.backends.mkldnn.enabled",
        "torch.backends.mkldnn.enabled = not torch.backends.mkldnn.enabled",
        "torch.backends.mkldnn.enabled = True",
    ),
    "an object in C": Place(
        "db@ = sqlite3.connect(':memory:'); db@.execute('create table t(x)')",
        "db@.execute('select count(*) from t').fetchone()[0]",
        "db@.execute('insert into t values (1)')",
        "db@.close()",
    ),
    "an iterator": Place("i@ = itertools.count()", "int(repr(i@)[6:-1])", "next(i@)"),
}
CHANGERS = ("parent", "worker", "import", "worker_init_fn")
# What else a program may do in `worker_init_fn`.
ENDINGS = {
    "finalizer": "multiprocessing.util.Finalize(None, save, (self, worker), exitpriority=1)",
    "thread": "threading.Thread(target=lambda: (time.sleep(0.02), append('late', 'x'))).start()",
}

MODULE = """
import contextvars, csv, functools, itertools, multiprocessing.util, os, pathlib, pickle, sqlite3
import logging, threading, time
import numpy as np, torch
import {name}_library as library

FOLDER = pathlib.Path(__file__).parent / "files"

def append(name, text):
    with open(FOLDER / name, "a") as file:
        file.write(text)

class Samples:
    def __len__(self):
        return {length} * {epochs}

    def __getitem__(self, index):
        if index == {bad_index}:
            raise KeyError(index)
        if index < {first_index}:
            return []
        values = read(self)
        by_worker(self)
        return [*values, *at_import]

def save(self, worker):
    if torch.__version__ < "2.15":  # Later ones have forgotten it by now.
        worker = torch.utils.data.get_worker_info().id
    append(f"saved by {{worker}}", f"{{read(self)}}")

def init(worker):
    self = torch.utils.data.get_worker_info().dataset
    by_worker_init_fn(self)
    {ending}

{parts}
by_import(Samples)
at_import = {at_import}
"""
LIBRARY = """
_counts = {}
def read(key): return _counts.get(key, 0)
def change(key): _counts[key] = read(key) + 1
"""


class Program(NamedTuple):
    places: dict  # By name: who changes it.
    changed_before: list  # The epochs before which the parent makes its changes.
    first_epoch: int  # Before it, samples touch none of the state.
    reads_at_import: bool
    bad_index: int | None
    ending: str | None

    def source(self, name):
        places = {
            place: Place(*(part.replace("@", str(number)) for part in PLACES[place][:4]))
            for number, place in enumerate(self.places)
        }

        def function(title, lines):
            return f"def {title}(self):\n" + textwrap.indent("\n".join([*lines, "pass"]), "    ")

        parts = [place.setup for place in places.values()]
        parts += [function("read", [f"return [{', '.join(p.read for p in places.values())}]"])]
        parts += [function("undo", [place.undo for place in places.values()])]
        for changer in CHANGERS:
            changes = [places[it].change for it, who in self.places.items() if changer in who]
            parts += [function(f"by_{changer}", changes)]
        return MODULE.format(
            name=name,
            length=LENGTH,
            epochs=EPOCHS,
            bad_index=self.bad_index,
            first_index=self.first_epoch * LENGTH,
            ending=ENDINGS.get(self.ending, "pass"),
            parts="\n".join(parts),
            at_import="read(Samples)" if self.reads_at_import else "[]",
        )

    def must_keep_its_workers(self):
        is_plain = all(PLACES[it].is_plain and "parent" not in by for it, by in self.places.items())
        return is_plain and self.bad_index is None and not self.ending


def random_program(rng):
    plain = [name for name, place in PLACES.items() if place.is_plain]
    names = rng.sample(plain if rng.random() < 0.25 else list(PLACES), rng.choice((1, 1, 2, 3)))
    return Program(
        {name: rng.sample(CHANGERS, rng.choice((1, 1, 2))) for name in names},
        changed_before=rng.sample(range(1, EPOCHS), rng.choice((1, 2))),
        first_epoch=rng.choice((0, 0, 0, 2)),
        reads_at_import=rng.random() < 0.3,
        bad_index=rng.choice((None,) * 5 + (rng.randrange(LENGTH * EPOCHS),)),
        ending=rng.choice((None,) * 6 + tuple(ENDINGS)),
    )


@contextlib.contextmanager
def _imported(program, folder, name):
    installed = folder / "installed"
    for made in (folder / "files", installed / f"{name}_library-1.dist-info"):
        made.mkdir(parents=True)
    (installed / f"{name}_library.py").write_text(LIBRARY)
    (folder / f"{name}.py").write_text(program.source(name))
    sys.path[:0] = str(folder), str(installed)
    try:
        module = importlib.import_module(name)
        yield module
        module.undo(None)
    finally:
        del sys.path[:2], sys.modules[name], sys.modules[f"{name}_library"]


def play(program, kind, method, folder):
    """Returns all that the user can see, and the loader."""
    with _imported(program, folder, "hostile_program") as module:
        seed_all(0)
        dataset, order, log = module.Samples(), [], []
        options = {"num_workers": 2, "multiprocessing_context": method}
        loader = kind(dataset, None, sampler=order, worker_init_fn=module.init, **options)
        for epoch in range(EPOCHS):
            if epoch in program.changed_before:
                module.by_parent(dataset)
            order[:] = range(epoch * LENGTH, (epoch + 1) * LENGTH)
            batches = iter(loader)
            for _ in order:
                try:
                    log.append([float(value) for value in next(batches)])
                except KeyError as error:
                    log.append(str(error).partition("\n")[0])
            assert next(batches, None) is None
            log.append({path.name: path.read_text() for path in module.FOLDER.iterdir()})
    return log, loader
