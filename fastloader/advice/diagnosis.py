"""Names the bottleneck, and ranks the remedies that the evidence supports."""

import dataclasses

from fastloader.advice import caching, passes, samples, streams, workers
from fastloader.advice.evidence import Evidence
from fastloader.stats.remedy import Remedy
from fastloader.stats.report import Diagnosis

_KEEPING_UP = 0.15  # Of the loop spent waiting. Below this, a faster loader would gain little.
_WORTH_SAYING = 1.15  # As a gain.
_WORTH_NAMING = 0.1  # Of the work.
_NO_REMEDY = "fastloader knows no remedy for that."

# The groups come in this order: settings, before what needs a promise or memory, before rewriting.
_REMEDIES = [
    [
        samples.fewer_decodes,
        streams.no_closing_sleep,
        workers.more_cpus,
        workers.no_workers,
        workers.more_workers,
        workers.deeper_prefetch,
        workers.fewer_library_threads,
        workers.fewer_torch_threads,
        workers.rarer_collections,
    ],
    [passes.kept_caches, passes.promise, passes.persistence],
    [caching.keeping],
    [samples.declaration, samples.without_python_step],
]


def diagnose(evidence: Evidence) -> Diagnosis:
    if not evidence.totals.batches:
        return Diagnosis("consumer", "No batch has been loaded yet.", [])
    bottleneck = _bottleneck(evidence)
    is_slow = evidence.totals.wait_fraction >= _KEEPING_UP
    remedies, idle = _for_speed(evidence) if is_slow else [], streams.idle_workers(evidence)
    if is_slow and evidence.is_crowded and not workers.more_cpus(evidence):
        # Each time that was measured is then partly another program's.
        remedies = [dataclasses.replace(it, is_rough=True) for it in remedies]
        advice = " ".join([*map(str, remedies[:1]), workers.describe_crowding(evidence)])
    elif remedies or (is_slow and idle):
        advice = str(remedies[0] if remedies else idle)
    else:
        advice = _without_remedy(evidence, bottleneck)
    for_memory = filter(None, [idle, samples.packed_list(evidence)])
    return Diagnosis(bottleneck, advice, [*remedies, *for_memory])


def _for_speed(evidence: Evidence) -> list[Remedy]:
    ranked = []
    for group in _REMEDIES:
        found = [it for find in group if (it := find(evidence)) and _gain(it) >= _WORTH_SAYING]
        ranked += sorted(found, key=_gain, reverse=True)
    return ranked


def _gain(remedy: Remedy) -> float:
    return remedy.gain or 1.0


def _bottleneck(evidence: Evidence) -> str:
    totals = evidence.totals
    if totals.wait_fraction < _KEEPING_UP:
        return "gpu" if totals.gpu_s > _KEEPING_UP * totals.loop_s else "consumer"
    if totals.startup_s > totals.waited_s / 2:
        return "startup"
    stages = {
        "fetch": totals.fetch_s,
        "collate": totals.collate_s,
        "transfer": totals.pack_s + totals.unpack_s,
        "gc": totals.gc_s + totals.loop_gc_s,
    }
    stage = max(stages, key=stages.__getitem__)
    return "straggler" if stage == "fetch" and workers.has_stragglers(evidence) else stage


def _without_remedy(evidence: Evidence, bottleneck: str) -> str:
    recorder = evidence.recorder
    after = " after its first pass" if evidence.is_of_later_passes else ""
    if bottleneck == "consumer":
        return f"The loader keeps up{after}: the time goes to the training step."
    if bottleneck == "gpu":
        return f"The loader keeps up{after}: next() waits for the GPU, and not for data."
    if recorder.fallbacks.total() > recorder.totals.batches / 4:
        cause = recorder.fallbacks.most_common(1)[0][0]
        return f"Many batches are read again on the loop's own thread. The cause: {cause}"
    if bottleneck == "startup" and not evidence.is_of_later_passes:
        return passes.describe_startup(evidence)
    return f"{_describe(evidence, bottleneck)} {_NO_REMEDY}"


def _describe(evidence: Evidence, bottleneck: str) -> str:
    totals = evidence.totals
    if bottleneck == "startup":
        return passes.describe_startup(evidence)
    if bottleneck == "straggler":
        return workers.describe_stragglers(evidence)
    if (step := samples.costliest_step(evidence)) and step[1] > _WORTH_NAMING * totals.work_s:
        return samples.describe_step(evidence, *step)
    fetching = "Reading in C++" if evidence.recorder.lane == "native" else "Loading samples"
    what, took_s = {
        "fetch": (fetching, totals.fetch_s),
        "collate": ("collate_fn", totals.collate_s),
        "transfer": ("Moving batches to the loop", totals.pack_s + totals.unpack_s),
        "gc": ("Python's garbage collector", totals.gc_s + totals.loop_gc_s),
    }[bottleneck]
    busy = f"{totals.cpu_s / totals.loop_s:.1f} of {evidence.cpus} CPUs busy"
    return f"{what} costs most: {took_s / totals.batches * 1e3:.3g} ms a batch, with {busy}."
