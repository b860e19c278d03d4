"""Before a stream resumes by skipping, a pass reads up to the saved position and checks its marks.

Usually that pass then simply goes on. If its workers do not all arrive at once, as with
`in_order=False`, it is dropped, and the workers of another skip the batches themselves.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from fastloader.epoch import marks
from fastloader.epoch.order_state import OrderSources, sparing_generators
from fastloader.epoch.progress import Progress
from fastloader.epoch.resume import Misfit, warn_misfit

if TYPE_CHECKING:
    from fastloader.epoch.session import Session


def start_pass(loader: DataLoader, session: "Session", start: Callable[[], Any]) -> Any:
    """`start` makes the loader's iterator, which takes up `session.resume`."""
    if (last := session.progress) and last.set_aside:
        OrderSources(loader).restore(last.set_aside)
        last.set_aside = {}
    if (resume := session.resume) is None or (rehearsal := resume.rehearsal(loader)) is None:
        return start()
    session.resume, progress, goal = rehearsal
    try:
        iterator = start()
        if session.progress is not progress:  # The state no longer fitted.
            return iterator
        with sparing_generators():
            if _catch_up(iterator, progress, goal):
                return iterator
        session.resume = resume
    except Misfit as misfit:
        warn_misfit(misfit)
    except BaseException:
        session.resume = resume
        raise
    del iterator  # So that its workers are free.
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
