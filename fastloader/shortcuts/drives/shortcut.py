"""Notices that samples wait for a drive, and then has C++ threads open each batch's files ahead.

Until samples wait, it only reads two clocks. It then watches what they open. Where it sees that,
the dataset is handed each file open. Where it does not, the files are guessed and only read, which
helps on a drive with a cache. No thread and no open file outlasts the batch that it is for.
"""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset

from fastloader import _core
from fastloader.compat.first_calls import Listening
from fastloader.contract.reader import Reader
from fastloader.pool.job import Allocate, Job, Steps
from fastloader.shortcuts.decision import Decision, Reporter, Where
from fastloader.shortcuts.drives import opens, paths
from fastloader.survey.holdings import Survey

_MOST_SEARCHES = 8  # For the patterns of one dataset, in a pass.
_WORTHWHILE = 0.75  # The share of the wait that may remain,
_TRIAL_BATCHES = 3  # and in how many batches on end it may be more.
_UNSEEN = "the files are not opened by Python's open() in a worker process"

# By the types of a job's datasets, how long a sample waited unaided. A later pass starts from that.
_unaided_s: dict[tuple[str, ...], float] = {}
_worker_patches: list[contextlib.ExitStack] = []  # It has one in a worker process, during a pass.


class _Plan(NamedTuple):
    indices: Any
    guesses: list[tuple[paths.Pattern, list[str]]]
    files: _core.FilesAhead


class _Reading:
    """Reads ahead for one worker in one pass."""

    def __init__(
        self, job: Job, reporter: Reporter, kinds: tuple[str, ...], may_patch: bool
    ) -> None:
        self._job, self._reporter, self._kinds = job, reporter, kinds
        self._patches = _worker_patches[-1] if may_patch else None
        self._drive = _core.DrivePace()
        self._patterns: dict[int, list[paths.Pattern]] = {}  # By the id of their dataset.
        self._searches: Counter[int] = Counter()
        self._is_watching = self._sees_opens = False
        self._may_wait, self._batches, self._next_guess_at = True, 0, 0.0
        self._in_vain, self._has_patched = 0, False
        self._next: _Plan | None = None
        # These are of the batch in hand.
        self._indices: Any = None
        self._upcoming: Callable[[], Any] = list
        self._unkept: Callable[[Any], Any] | None = None
        self._files: _core.FilesAhead | None = None
        self._guesses: list[tuple[paths.Pattern, list[str]]] = []
        self._planned: set[str] = set()
        self._opened: set[str] = set()
        self._taken = 0
        if kinds in _unaided_s:
            self._watch()

    def around(
        self, indices: Any, load: Callable[[], Any], upcoming: Callable[[], Any], unkept: Any
    ) -> Any:
        self._indices, self._unkept = indices if self._job.batched else [indices], unkept
        queued_s = _core.queued_s() if self._may_wait else math.nan
        started_s = perf_counter() - thread_time()
        samples = self._watched(load, upcoming) if self._is_watching else load()
        count = len(self._indices) if type(self._indices) in (list, tuple) else 1
        waited_s = (perf_counter() - thread_time() - started_s) / max(1, count)
        self._may_wait = waited_s >= _core.SLOW_FILE_S or self._is_watching
        if self._may_wait and not math.isnan(
            queued_s
        ):  # To wait for a CPU is not to wait for a file.
            self._judge(waited_s - (_core.queued_s() - queued_s) / max(1, count))
        return samples

    def _watch(self) -> None:
        self._is_watching = True
        if self._patches and not self._has_patched:
            self._has_patched = True  # They stay for the pass, since only then is the worker kept.
            self._patches.enter_context(opens.patched())
            self._patches.callback(self._drop_next)

    def _watched(self, load: Callable[[], Any], upcoming: Callable[[], Any]) -> Any:
        self._planned, self._opened, self._taken, self._upcoming = set(), set(), 0, upcoming
        outer, opens.current.watcher = opens.current.watcher, self
        try:
            if self._patterns:
                with self._guessing():
                    self._plan()
            return load()
        finally:
            opens.current.watcher, self._upcoming = outer, list  # Or it would hold the fetcher.
            self._close()

    def _close(self) -> None:
        files, self._files = self._files, None
        if files:
            files.close()

    def _drop_next(self) -> None:
        following, self._next = self._next, None
        if following:
            following.files.close()

    @contextlib.contextmanager
    def _guessing(self) -> Iterator[None]:
        watcher, opens.current.watcher = opens.current.watcher, None
        try:
            with Listening(False):  # It is none of the dataset's doing.
                yield
        except Exception as error:
            if self._drive.is_slow:
                self._reporter.gave_way(f"the next files cannot be told: {error}")
        finally:
            opens.current.watcher = watcher

    def _plan(self) -> None:
        self._close()
        if self._next and self._next.indices == self._indices and not self._opened:
            plan, self._next = self._next, None
        else:
            self._drop_next()
            plan = self._plan_of(self._indices, self._opened)
        self._files, self._guesses = plan.files, plan.guesses
        self._planned = {path for _, guessed in plan.guesses for path in guessed}

    def _plan_of(self, indices: Any, done: Container[str] = ()) -> _Plan:
        due, guesses = list[tuple[int, str]](), []
        wanted = self._unkept(indices) if self._unkept else indices
        for dataset, rows, places in paths.shares_of(self._job.dataset, wanted):
            for pattern in self._patterns.get(id(dataset), ()):
                guesses.append((pattern, guessed := pattern.paths(rows)))
                due += zip(places, guessed, strict=True)
        names = [path for _, path in sorted(due, key=lambda it: it[0]) if path not in done]
        # Where an open file cannot be replaced, holding one could make the dataset fail.
        holds = self._sees_opens and not _core.OPEN_FILES_STAY
        files = _core.FilesAhead([*map(os.fsencode, names)], holds, self._drive)
        return _Plan(indices, guesses, files)

    # As the watcher of `opens`

    def take(self, path: str) -> _core.Descriptor | None:
        self._opened.add(path)
        if not (self._files and path in self._planned):
            return None
        # Only a worker process has a moment at which to close what a cancelled batch leaves.
        if self._patches and not self._next and self._files.has_begun_all and self._drive.is_slow:
            with self._guessing():
                if self._job.batched and type(indices := self._upcoming()) is list:
                    self._next = self._plan_of(indices)
        file = self._files.take(os.fsencode(path))
        self._taken += file is not None
        return file

    def note_opened(self, path: str, took_s: float) -> None:
        if path in self._planned:
            return
        if not self._patterns:
            self._drive.note(took_s)
        if self._drive.is_slow and took_s >= _core.SLOW_FILE_S:
            with self._guessing():
                self._learn(path)

    def _learn(self, path: str) -> bool:
        shares = paths.shares_of(self._job.dataset, self._indices)
        if sum(len(share.rows) for share in shares) < 2:
            self._reporter.gave_way("it looks only within a batch, and a batch has one sample")
            return False
        for share in shares:
            key = id(share.dataset)
            # The file of a kept sample is left out of the plan, and opened if that hit is checked.
            known = self._patterns.get(key, ()) if self._sees_opens else ()
            if any(path in it.paths(share.rows) for it in known):
                return True
            if self._searches[key] >= _MOST_SEARCHES:
                continue
            if pattern := paths.pattern_of(path, share):
                if not self._sees_opens:
                    self._patterns, self._sees_opens = {}, True
                self._patterns.setdefault(key, []).append(pattern)
                self._searches[key] += 1
                self._plan()
                return True
        self._searches.update(id(share.dataset) for share in shares)
        if not self._patterns and min(self._searches.values()) == _MOST_SEARCHES:
            self._reporter.gave_way(f"no list or table of the dataset leads to paths like {path!r}")
        return False

    # After a batch

    def _judge(self, waited_s: float) -> None:
        self._batches += 1
        if self._planned:
            self._judge_the_gain(waited_s)
        elif waited_s >= _core.SLOW_FILE_S and self._in_vain < _TRIAL_BATCHES:
            _unaided_s[self._kinds] = waited_s
            if not self._is_watching:
                self._watch()
            elif not self._patterns and self._batches >= self._next_guess_at:
                self._next_guess_at = 4 * self._batches  # The samples may wait for something else.
                with self._guessing():
                    self._guess()
        elif not self._patterns:
            self._is_watching = False
            _unaided_s.pop(self._kinds, None)

    def _guess(self) -> None:
        # A drive may open a file at once, and be slow to give its first bytes.
        shares = paths.shares_of(self._job.dataset, self._indices)
        for share in shares if sum(len(share.rows) for share in shares) > 1 else ():
            seen = (paths.pattern_of(path, share) for path in sorted(self._opened)[:2])
            if pattern := next(filter(None, seen), None):
                self._sees_opens = True
            if pattern := pattern or paths.likely_pattern(share):
                self._patterns[id(share.dataset)] = [pattern]

    def _drop_wrong_patterns(self) -> None:
        for pattern, guessed in self._guesses if self._sees_opens else ():
            if 2 * len(self._opened.intersection(guessed)) < len({*guessed}):
                for known in self._patterns.values():
                    known[:] = [it for it in known if it is not pattern]
        self._patterns = {key: known for key, known in self._patterns.items() if known}

    def _judge_the_gain(self, waited_s: float) -> None:
        self._drop_wrong_patterns()
        if not self._drive.is_slow:
            self._patterns, self._sees_opens = {}, False
            self._searches.clear()
        elif waited_s <= _WORTHWHILE * _unaided_s.get(self._kinds, math.inf):
            self._in_vain = 0
            self._reporter.used()
        else:
            self._in_vain += 1
        if self._in_vain == _TRIAL_BATCHES:
            self._patterns, self._is_watching, self._planned = {}, False, set()
            cause = "" if self._taken else f": the drive has no cache, and {_UNSEEN}"
            self._reporter.gave_way(f"reading ahead did not shorten the wait{cause}")
        if not self._patterns:
            self._drop_next()


@dataclass
class _Watching(Decision):
    kinds: tuple[str, ...]
    may_patch: bool

    @contextlib.contextmanager
    def patches(self, reporter: Reporter) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            _worker_patches.append(stack)
            stack.callback(_worker_patches.pop)
            yield

    def steps(self, job: Job, reporter: Reporter, allocate: Allocate) -> Steps:
        return Steps(around=_Reading(job, reporter, self.kinds, self.may_patch).around)


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    kinds = {type(leaf) for leaf in survey.leaves}
    if job.iterable or all(kind is TensorDataset or issubclass(kind, Reader) for kind in kinds):
        return None
    return _Watching(tuple(sorted(kind.__qualname__ for kind in kinds)), where.lane == "process")
