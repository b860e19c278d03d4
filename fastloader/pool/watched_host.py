"""What a worker process does after a pass, whatever its start method."""

import contextlib
import multiprocessing.resource_sharer
import sys
from collections.abc import Callable

from fastloader import system
from fastloader.compat import cpython
from fastloader.compat.first_calls import Listening
from fastloader.pool.job import Tell
from fastloader.pool.worker import Host
from fastloader.reuse.watch import Watch


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


class WatchedHost(Host):
    """Keeps its worker only if the watch has seen the pass leave nothing behind."""

    _watch: Watch
    _runs_exit_hooks = True

    def report(self, tell: Tell, looks_closely: bool = False) -> None:
        if findings := self._watch.take_findings(looks_closely):
            tell(findings)

    def objection(self, tell: Tell, has_failed: bool) -> str | None:
        # It serves the descriptors of tensors that torch's own reducers sent, which have arrived.
        multiprocessing.resource_sharer.stop()
        self.report(tell)
        is_promised = self._watch.snapshot.scope.is_lenient
        failure = "the last pass failed" if has_failed and not is_promised else None
        return self._watch.objection() or failure

    def leave(self, close_pass: Callable[[], str | None]) -> str | None:
        problem = self._watch.undo(close_pass)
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
