"""Remedies for the pause at the start of each pass."""

import statistics

from fastloader.advice.evidence import Evidence
from fastloader.epoch.arguments import options_of
from fastloader.epoch.lookahead import obstacle_to_guessing
from fastloader.reuse.origin import only_seeds
from fastloader.stats.remedy import Remedy

_PROMISE = "If the dataset, its code and its files never change between passes"
# Of the reasons to start workers again, these say only that a change could not be ruled out.
_UNPROVEN = ("is too large to compare", "cannot be seen")
_OWN_DOING = "a worker "  # The reasons that begin so are no change of the parent's.
_LEAST_CACHED_OBJECTS = 1000
_WARMING = 0.2  # The share of loading that goes into filling a cache.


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


def _cache_finding(evidence: Evidence) -> str | None:
    """Says what shows that workers fill a cache, which each pass then finds empty."""
    totals, recorder = evidence.totals, evidence.recorder
    if recorder.lane != "process" or evidence.is_stream or evidence.loader.persistent_workers:
        return None
    if recorder.dropped_objects >= max(_LEAST_CACHED_OBJECTS, totals.batches / totals.passes):
        return (
            f"A worker stores some {recorder.dropped_objects:,} objects in a pass, as in a cache, "
            "and begins the next without them."
        )
    # A library's cache does not show as objects, but makes a new worker's batches ever quicker.
    length = totals.batches // totals.passes
    if not (_restart_reasons(evidence) and (late := evidence.recent_work_s[-(length // 3) :])):
        return None
    warming = 1 - statistics.mean(late) * totals.batches / (totals.fetch_s + totals.collate_s or 1)
    if length < 6 or warming < _WARMING or totals.fetch_s < totals.startup_s:
        return None
    return "Each pass starts new workers, whose batches get quicker as they go, as with a cache."


def kept_caches(evidence: Evidence) -> Remedy | None:
    if not evidence.is_of_later_passes or (finding := _cache_finding(evidence)) is None:
        return None
    for why, count in evidence.recorder.refreshes().items():
        is_a_change = not (why.endswith(_UNPROVEN) or why.startswith(_OWN_DOING))
        if is_a_change and (count > 1 or why.startswith("dataset")):
            return None  # Persistent workers would miss it.
    totals, condition = evidence.totals, "If the dataset never changes between passes"
    gain = evidence.gain_by_saving(totals.startup_s + totals.fetch_s / evidence.workers)
    line = "persistent_workers=True"
    return Remedy(finding, line, "argument", gain, True, condition, is_rough=True)


def promise(evidence: Evidence) -> Remedy | None:
    loader, totals, reasons = evidence.loader, evidence.totals, _restart_reasons(evidence)
    if not (evidence.workers and evidence.is_of_later_passes):
        return None
    if options_of(loader).reuse_workers is not True or loader.persistent_workers:
        return None
    if _cache_finding(evidence):
        return None  # It too would empty that cache for each pass.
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
    if kept_caches(evidence) or not all(
        why.endswith(_UNPROVEN) for why in _restart_reasons(evidence)
    ):
        return None
    condition = "If the dataset never changes, and worker_init_fn need run only once"
    gain = evidence.gain_by_saving(evidence.totals.startup_s)
    finding = describe_startup(evidence)
    return Remedy(finding, "persistent_workers=True", "argument", gain, True, condition)
