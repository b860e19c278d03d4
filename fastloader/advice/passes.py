"""Remedies for the pause at the start of each pass."""

from fastloader.advice.evidence import Evidence
from fastloader.epoch.lookahead import obstacle_to_guessing
from fastloader.reuse.origin import only_seeds
from fastloader.stats.remedy import Remedy

_PROMISE = "If the dataset, its code and its files never change between passes"
# Of the reasons to start workers again, these say only that a change could not be ruled out.
_UNPROVEN = ("is too large to compare", "cannot be seen")


def _restart_reasons(evidence: Evidence) -> list[str]:
    return list(evidence.recorder.refreshes())


def _pause(evidence: Evidence) -> str:
    totals = evidence.totals
    pause_s = (totals.startup_s + totals.first_batch_s) / totals.passes
    return f"Each pass waits {pause_s * 1e3:,.0f} ms for its first batch"


def _runs_init(evidence: Evidence) -> bool:
    init = evidence.loader.worker_init_fn
    return bool(evidence.workers and init and not only_seeds(init))


def describe_startup(evidence: Evidence) -> str:
    reasons = _restart_reasons(evidence)
    if not evidence.is_of_later_passes:
        return (
            f"Most of the wait is for the first batch, {evidence.totals.startup_s:.2f} s so far. "
            "Keep one loader for all epochs, so that it can keep its workers."
        )
    if reasons:
        return f"{_pause(evidence)}, and starts new workers because {reasons[0]}."
    if evidence.is_stream:
        return f"{_pause(evidence)}, while the stream starts."
    return _pause(evidence) + (", after running worker_init_fn." if _runs_init(evidence) else ".")


def promise(evidence: Evidence) -> Remedy | None:
    loader, totals, reasons = evidence.loader, evidence.totals, _restart_reasons(evidence)
    if not (evidence.workers and evidence.is_of_later_passes):
        return None
    if loader.reuse_workers is not True or loader.persistent_workers:
        return None
    if not all(why.endswith(_UNPROVEN) for why in reasons):
        return None  # It was seen to change, so the promise would give stale batches.
    if loader.worker_init_fn is not None and totals.startup_s > totals.loop_s / 2:
        return None  # That still runs for each pass, with too little time in which to hide it.
    saved_s = totals.startup_s if reasons else 0.0
    if not obstacle_to_guessing(loader):
        # Loading early hides the pause only as far as the workers have time to spare.
        saved_s = max(saved_s, min(totals.startup_s + totals.first_batch_s, evidence.idle_s))
    gain = evidence.gain_by_saving(saved_s)
    finding = describe_startup(evidence)
    return Remedy(finding, 'reuse_workers="always"', "argument", gain, True, _PROMISE)


def persistence(evidence: Evidence) -> Remedy | None:
    loader = evidence.loader
    if not (evidence.is_of_later_passes and _runs_init(evidence)) or loader.persistent_workers:
        return None
    if not all(why.endswith(_UNPROVEN) for why in _restart_reasons(evidence)):
        return None
    condition = "If the dataset never changes, and worker_init_fn need run only once"
    gain = evidence.gain_by_saving(evidence.totals.startup_s)
    finding = describe_startup(evidence)
    return Remedy(finding, "persistent_workers=True", "argument", gain, True, condition)
