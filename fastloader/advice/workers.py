"""Remedies in how many workers there are, and in what else competes with them."""

import math
import os
import statistics
import sys

import torch

from fastloader import system
from fastloader.advice.evidence import Evidence
from fastloader.advice.schedule import replayed_s
from fastloader.advice.streams import fed_workers
from fastloader.epoch.autotune import AutoWorkers
from fastloader.stats.remedy import Place, Remedy
from fastloader.system import resources

_HANDOVER_S = 150e-6  # The CPU time that it takes to get a batch from a worker process.
_MOST_WAITING_WORKERS = 32
_MOSTLY_WAITING = 0.5  # The share of the work's time that is CPU time.
_MOST_PREFETCHED, _MOST_PREFETCHED_BYTES = 64, 1 << 30
_USUAL_PREFETCH, _NEARLY_BEST = 2, 1.05
_QUEUEING = 0.15  # The share of the loop for which each worker waits for a CPU.
_THREAD_SETTINGS = {"numpy": "OPENBLAS_NUM_THREADS=1", "cv2": "OPENCV_FOR_THREADS_NUM=1"}


def no_workers(evidence: Evidence) -> Remedy | None:
    totals, loader = evidence.totals, evidence.loader
    # These shortcuts need workers, and a stream's order depends on how many it has.
    needs_workers = evidence.uses("h5py", "zarr", "torchvision") or evidence.is_stream
    if evidence.recorder.lane != "process" or needs_workers or loader.worker_init_fn:
        return None
    if evidence.recorder.pinned:  # The loop itself would have to pin them.
        return None
    loading_s = totals.fetch_s + totals.collate_s + totals.gc_s
    gain = evidence.gain_by_saving(totals.waited_s - loading_s)
    finding = (
        f"A batch takes {loading_s / totals.batches * 1e3:.2g} ms to load, and the loop waits "
        f"{totals.waited_s / totals.batches * 1e3:.2g} ms to get it from a worker."
    )
    return Remedy(finding, "num_workers=0", "argument", gain)


def _cpu_share(evidence: Evidence) -> float:
    """Gives the share of loading that is computing, once the wait for a CPU is left out."""
    totals, workers, lane = evidence.totals, evidence.workers, evidence.recorder.lane
    if lane == "process":
        cpu_s = totals.worker_cpu_s + totals.worker_library_cpu_s
    else:
        cpu_s = totals.loop_library_cpu_s if workers else totals.cpu_s
    queued_s = totals.worker_queued_s if workers else evidence.queued_share * totals.work_s
    # Threads that wait for the GIL are as good as computing.
    working_s = min(totals.work_s, totals.loop_s) if lane == "thread" else totals.work_s
    return min(1.0, max(cpu_s / max(working_s - queued_s, 1e-9), 1e-3))


def more_workers(evidence: Evidence) -> Remedy | None:
    totals, workers, cpus = evidence.totals, evidence.workers, evidence.cpus
    if isinstance(evidence.loader.num_workers, AutoWorkers) or not totals.work_s:
        return None
    rest_s = totals.loop_s - totals.waited_s + totals.startup_s + _HANDOVER_S * totals.batches
    if is_waiting := (cpu_share := _cpu_share(evidence)) < _MOSTLY_WAITING:
        wanted = min(math.ceil(cpus / cpu_share), math.ceil(totals.work_s / rest_s))
        wanted = min(wanted, max(cpus, _MOST_WAITING_WORKERS))
        finding = f"Loading spends {1 - cpu_share:.0%} of its time waiting, as for storage."
    elif evidence.is_crowded or (workers and evidence.recorder.lane == "thread"):
        return None
    else:
        wanted = min(cpus, math.ceil(totals.work_s / rest_s))
        finding = f"The program keeps {totals.cpu_s / totals.loop_s:.1f} of {cpus} CPUs busy."
        finding = finding if workers else f"One thread does all the loading, on {cpus} CPUs."
    wanted = min(wanted, totals.batches // totals.passes)
    needs_prefetch = evidence.is_stream or (workers and not is_waiting)
    if wanted <= workers or (needs_prefetch and has_stragglers(evidence)):
        return None
    if fed_workers(evidence) < workers:
        return None
    cpu_s = totals.cpu_s
    if not workers:
        # While the loop loads, its libraries' threads mostly spin. In workers torch starts none.
        spinning_s = totals.loop_library_cpu_s * totals.wait_fraction
        cpu_s += 2 * _HANDOVER_S * totals.batches - spinning_s
    working_s = replayed_s(evidence, wanted, evidence.loader.prefetch_factor or _USUAL_PREFETCH)
    loop_s = max(rest_s, totals.startup_s + working_s, cpu_s / cpus)
    if not (workers or is_waiting):
        loop_s = max(loop_s, _crowded_step_s(evidence) + totals.work_s / wanted)
    if has_stragglers(evidence):
        finding = f"{describe_stragglers(evidence)} {finding}"
    condition = (
        "If each worker reads only its own share of the stream" if evidence.is_stream else ""
    )
    gain = evidence.gain_by_saving(totals.loop_s - loop_s)
    # The first workers may also bring shortcuts, whose gain nothing here has measured.
    is_rough = any("worker process" in it for it in evidence.recorder.shortcuts.values())
    # What they wait for may not serve more of them at once, so that gain is a bound.
    return Remedy(
        finding, f"num_workers={wanted}", "argument", gain, is_waiting, condition, is_rough
    )


def more_cpus(evidence: Evidence) -> Remedy | None:
    """A library may bind a thread to one CPU, which the workers that it forks then inherit."""
    shares = [*evidence.recorder.worker_cpus.values()]
    used, allowed = frozenset[int]().union(*shares), system.affinity(os.getppid())
    is_confined = len(shares) > len(used) and len(allowed) > len(used)
    if not is_confined or evidence.queued_share < _QUEUEING or resources.local_ranks() > 1:
        return None
    finding = (
        f"The {evidence.workers} workers may run on only {len(used)} of {len(allowed)} CPUs, and "
        f"wait for one {evidence.queued_share:.0%} of the time."
    )
    gain = evidence.gain_by_saving(evidence.queued_share * evidence.totals.loop_s)
    condition = "If a library did that, and not your scheduler"
    place: Place = "statement" if used == system.affinity() else "worker"
    line = "import os; os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))"
    return Remedy(finding, line, place, gain, True, condition)


def describe_crowding(evidence: Evidence) -> str:
    totals = evidence.totals
    return (
        f"The CPUs are busy with other work: loading waits for one {evidence.queued_share:.0%} of "
        f"the time, and the program gets {totals.cpu_s / totals.loop_s:.1f} of {evidence.cpus}."
    )


def _crowded_step_s(evidence: Evidence) -> float:
    """At least this much of the training step has a thread on every CPU, and none for a worker."""
    totals = evidence.totals
    return max(0.0, totals.loop_library_cpu_s / max(1, evidence.cpus - 1) - totals.waited_s)


def _slow_batches_s(evidence: Evidence) -> list[float]:
    """Those far slower than the usual one, if they are most of the recent work."""
    recent = evidence.recent_work_s
    if len(recent) < 4:
        return []
    limit_s = 5 * statistics.median(recent) + 0.005
    slow = [took_s for took_s in recent if took_s > limit_s]
    return slow if sum(slow) > sum(recent) / 2 else []


def has_stragglers(evidence: Evidence) -> bool:
    return bool(_slow_batches_s(evidence))


def describe_stragglers(evidence: Evidence) -> str:
    if evidence.is_stream:
        return "The stream gives its batches in bursts."
    slowest = evidence.recorder.slowest
    index = max(slowest, key=slowest.__getitem__, default=None)
    if index is None or slowest[index] < max(evidence.recent_work_s) / 4:
        return "A few slow batches hold up the rest."
    return (
        f"A few slow samples hold up the rest: index {index} took {slowest[index] * 1e3:,.0f} ms."
    )


def deeper_prefetch(evidence: Evidence) -> Remedy | None:
    """Others work on while one is slow. Unlike in_order=False, it keeps the order."""
    loader, totals, workers = evidence.loader, evidence.totals, fed_workers(evidence)
    if not (workers and (prefetch := loader.prefetch_factor) and loader.in_order):
        return None
    if len(evidence.recent_work_s) < 4:
        return None
    depths = [prefetch << n for n in range(8) if prefetch << n <= max(prefetch, _MOST_PREFETCHED)]
    loops_s = {depth: replayed_s(evidence, workers, depth) for depth in depths}
    best_s = min(loops_s.values())
    depth = next(depth for depth in depths if loops_s[depth] <= _NEARLY_BEST * best_s)
    if depth == prefetch:
        return None
    spare_s = totals.loop_s - totals.cpu_s / evidence.cpus
    gain = evidence.gain_by_saving(min(loops_s[prefetch] - loops_s[depth], spare_s, totals.wait_s))
    finding = describe_stragglers(evidence)
    if evidence.ring_bytes * depth // prefetch <= _MOST_PREFETCHED_BYTES:
        return Remedy(finding, f"prefetch_factor={depth}", "argument", gain)
    if workers > 1:
        return Remedy(finding, "in_order=False", "argument", gain, False, "If the order may vary")
    return None


def fewer_library_threads(evidence: Evidence) -> Remedy | None:
    totals = evidence.totals
    # Their threads are our own, or zarr's.
    if evidence.uses("h5py", "zarr") or evidence.survey.readers:
        return None
    # Its threads work while the worker's own sleeps, so one would take as long as all of them.
    if "tokenizers" in sys.modules and os.environ.get("TOKENIZERS_PARALLELISM") != "false":
        return None
    if evidence.workers < evidence.cpus or not evidence.saturates_cpus:
        return None
    if totals.worker_library_cpu_s < totals.cpu_s / 4:
        return None
    share = totals.worker_library_cpu_s / totals.cpu_s
    finding = (
        f"Threads that libraries start inside the workers take {share:.0%} of the CPU time, "
        "though there is a worker for each CPU."
    )
    line = " ".join(setting for name, setting in _THREAD_SETTINGS.items() if name in sys.modules)
    return Remedy(
        finding, line, "environment", evidence.gain_by_saving(share * totals.loop_s), True
    )


def fewer_torch_threads(evidence: Evidence) -> Remedy | None:
    totals = evidence.totals
    if evidence.recorder.lane != "process" or torch.get_num_threads() == 1:
        return None
    share = totals.loop_library_cpu_s / max(totals.cpu_s, 1e-9)
    if share < 0.1 or not evidence.saturates_cpus:
        return None
    finding = f"The training step's extra threads take {share:.0%} of CPUs that the workers need."
    condition = "If the model is small, or on a GPU"
    return Remedy(finding, "torch.set_num_threads(1)", "top", 1 / (1 - share), True, condition)


def rarer_collections(evidence: Evidence) -> Remedy | None:
    totals = evidence.totals
    paused_s = totals.loop_gc_s + totals.gc_s / max(1, evidence.workers)
    finding = f"Python's garbage collector takes {paused_s / totals.loop_s:.0%} of the loop."
    line = "import gc; gc.set_threshold(100_000)"
    return Remedy(finding, line, "top", evidence.gain_by_saving(paused_s), True)
