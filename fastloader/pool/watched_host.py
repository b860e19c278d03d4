"""What a worker process does after a pass, whatever its start method."""

import contextlib
import gc
import multiprocessing.resource_sharer
import sys
from collections.abc import Callable

from fastloader import system
from fastloader.compat import cpython
from fastloader.compat.first_calls import Listening
from fastloader.pool.job import Tell
from fastloader.pool.worker import Host
from fastloader.reuse.watch import Watch
from fastloader.stats.recorder import DroppedObjects


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


class WatchedHost(Host):
    """Keeps its worker only if the watch has seen the pass leave nothing behind."""

    _watch: Watch
    _tell: Tell
    _runs_exit_hooks = _is_first_pass = True

    def report(self, tell: Tell, looks_closely: bool = False) -> None:
        if findings := self._watch.take_findings(looks_closely):
            tell(findings)

    def objection(self, tell: Tell, has_failed: bool) -> str | None:
        # It serves the descriptors of tensors that torch's own reducers sent, which have arrived.
        multiprocessing.resource_sharer.stop()
        self.report(tell)
        self._tell = tell
        is_promised = self._watch.snapshot.scope.is_lenient
        failure = "the last pass failed" if has_failed and not is_promised else None
        return self._watch.objection() or failure

    def leave(self, close_pass: Callable[[], str | None]) -> str | None:
        counts: list[int] = []

        def close_and_count() -> str | None:
            problem = close_pass()
            # Counting takes milliseconds on a large heap. A spawned worker's job has gone by now.
            if self._is_first_pass and not self._watch.snapshot.scope.is_spawned:
                gc.collect()
                counts.append(sys.getallocatedblocks())
            return problem

        problem = self._watch.undo(close_and_count)
        self._is_first_pass = False
        if counts:
            self._tell(DroppedObjects(counts[0] - sys.getallocatedblocks()))
        flush_streams()
        return problem

    def wind_up(self, close_pass: Callable[[], object]) -> None:
        self._watch.give_up("the worker is exiting")
        with Listening(True):  # The parent must also compare what the exit hooks name.
            cpython.end_process(self._runs_exit_hooks)
        close_pass()
        self._finalize()
        flush_streams()
        # The consumer goes on before this process is gone, and may open these files for writing.
        system.let_go_of_files()

    def _finalize(self) -> None:
        """What the interpreter's own exit would do, where torch's worker gets that far."""
