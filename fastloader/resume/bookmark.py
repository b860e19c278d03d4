"""Keeps where a loader's latest pass stands, and the saved position that its next is to take up.

Before a stream resumes by skipping, a pass reads up to that position and checks its marks. Usually
that pass then simply goes on. If its workers do not all arrive at once, as with `in_order=False`,
it is dropped, and the workers of another skip the batches themselves.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from fastloader.randomness.generators import sparing_generators
from fastloader.resume import checkpoint, marks, restore
from fastloader.resume.checkpoint import State
from fastloader.resume.order_state import OrderSources
from fastloader.resume.progress import Progress
from fastloader.resume.restore import Misfit, Resume, warn_misfit


class Bookmark:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.resume: Resume | None = None
        self.why_unknown = ""  # It says why torch's iterator ran the latest pass, if that did.

    def save(
        self, loader: DataLoader, exact: bool = True, unused: int = 0, with_next_pass: bool = False
    ) -> State:
        """The latest `unused` batches count as not received. See `checkpoint.save` for the rest."""
        if self.resume is not None:
            return dict(self.resume.state)
        if self.why_unknown:
            return {**checkpoint.save(loader, None), "unknown": self.why_unknown}
        if (progress := self.progress) and unused and progress.trail:
            progress = progress.trail[-min(unused, len(progress.trail))]
        return checkpoint.save(loader, progress, with_next_pass, exact)

    def load(self, loader: DataLoader, state: State, **how: Any) -> None:
        """`restore.load` explains `how`."""
        self.resume, self.progress = restore.load(loader, state, **how), None

    def take_resume(self, loader: DataLoader) -> Resume | None:
        resume, self.resume, self.why_unknown = self.resume, None, ""
        return resume if resume and resume.still_fits(loader) else None

    def leave_to_torch(self, reason: str) -> None:
        resume, self.resume, self.why_unknown = self.resume, None, reason
        if resume is not None:
            warn_misfit(Misfit(f"{reason}, so torch runs the pass"))

    def start_pass(self, loader: DataLoader, start: Callable[[], Any]) -> Any:
        """`start` makes the loader's iterator, which calls `take_resume`."""
        if (last := self.progress) and last.set_aside:
            OrderSources(loader).restore(last.set_aside)
            last.set_aside = {}
        if (resume := self.resume) is None or (rehearsal := resume.rehearsal(loader)) is None:
            return start()
        self.resume, progress, goal = rehearsal
        try:
            iterator = start()
            if self.progress is not progress:  # The state no longer fitted.
                return iterator
            with sparing_generators():
                if _catch_up(iterator, progress, goal):
                    return iterator
            self.resume = resume
        except Misfit as misfit:
            warn_misfit(misfit)
        except BaseException:
            self.resume = resume
            raise
        del iterator  # That frees its workers.
        return start()


def _catch_up(iterator: Iterator[Any], progress: Progress, goal: Progress) -> bool:
    """Returns whether the iterator now stands where the saved one stood."""
    is_from_start = not progress.streams
    reached = {worker: at.batches for worker, at in progress.streams.items()}
    wanted = {worker: at.batches for worker, at in goal.streams.items() if at.batches}
    seen: dict[tuple[int, int], marks.Digests] = {}
    while any(reached.get(worker, 0) < count for worker, count in wanted.items()):
        before = progress.received + len(progress.also_received)
        try:
            next(iterator)
        except StopIteration:
            break
        except Exception:
            if progress.received + len(progress.also_received) == before:
                raise  # It is not a batch's own, which the loop met when that was first due.
            if not progress.live_stream:
                continue
        worker, count = progress.latest_of_stream()
        reached[worker] = count
        for number, *digests in progress.marks.get(worker, ())[-1:]:
            seen[worker, number] = marks.Digests(*digests)
    if not marks.are_repeated(goal.marks, seen):
        raise Misfit("the stream does not repeat its batches; seed it, or give it a state_dict")
    return is_from_start and reached == wanted
