"""Replays the recent batches under other settings, by torch's rules for giving tasks to workers."""

from collections.abc import Sequence

from fastloader.advice.evidence import Evidence


def _pass_s(works_s: Sequence[float], step_s: float, workers: int, prefetch: int) -> float:
    """A task is sent when an earlier batch is handed over, and batches are handed over in order."""
    free_at_s, handed_at_s, ahead = [0.0] * workers, list[float](), workers * prefetch
    loop_s = 0.0
    for number, work_s in enumerate(works_s):
        sent_at_s = handed_at_s[number - ahead] if number >= ahead else 0.0
        done_at_s = free_at_s[number % workers] = (
            max(free_at_s[number % workers], sent_at_s) + work_s
        )
        handed_at_s.append(max(loop_s, done_at_s))
        loop_s = handed_at_s[-1] + step_s
    return loop_s


def replayed_s(evidence: Evidence, workers: int, prefetch: int) -> float:
    """Gives the loop's time without its start-up, if each worker had a CPU whenever it wanted."""
    totals, recent = evidence.totals, evidence.recent_work_s
    if not recent:
        return totals.work_s / workers
    step_s = (totals.loop_s - totals.waited_s) / totals.batches
    length = max(1, (totals.batches - totals.opening_batches) // totals.passes)
    passes = (recent[first : first + length] for first in range(0, len(recent), length))
    recent_s = sum(_pass_s(each, step_s, workers, prefetch) for each in passes)
    # The record leaves out each worker's first batch, and the oldest ones.
    share = (totals.batches - totals.opening_batches) / len(recent)
    return max(recent_s * share, totals.work_s / workers)
