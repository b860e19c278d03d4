"""`loader.stats()`: the totals, a verdict, and one line of advice."""

import dataclasses
import html
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from fastloader import resources
from fastloader.stats.recorder import Recorder

_KEEPING_UP = 0.15  # Of the loop spent waiting. Below this, a faster loader would gain little.
_WASTEFUL_READS = 4.0


@dataclasses.dataclass(frozen=True, repr=False)
class Stats:
    """Totals since the loader was made. docs/why-slow.md explains each field."""

    batches: int
    wait_fraction: float
    bottleneck: str
    advice: str
    seconds: dict[str, float]
    slowest_samples: list[tuple[Any, float]]
    read_amplification: float | None
    cache_hits: int | None
    cache_misses: int | None
    ring_bytes: int
    lane: str
    lane_detail: str
    num_workers: int
    pinning: str
    worker_starts: int
    refreshes: dict[str, int]
    shortcuts: dict[str, str]
    passes_loaded_ahead: int
    lookahead: str
    copied_batches: dict[str, int]
    native_fallbacks: dict[str, int]

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __getitem__(self, field: str) -> Any:
        return vars(self)[field]

    def __repr__(self) -> str:
        return "\n".join([*(f"{name:<16} {value}" for name, value in self._rows()), self.advice])

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = [cell("th", name) + cell("td", html.escape(value)) for name, value in self._rows()]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table><p>{html.escape(self.advice)}</p>"

    def _rows(self) -> Iterator[tuple[str, str]]:
        def times(*names: str) -> str:
            return ", ".join(f"{name} {self.seconds[name]:.2f} s" for name in names)

        detail = f" ({self.lane_detail})" if self.lane_detail else ""
        yield "batches", f"{self.batches:,}"
        yield "bottleneck", f"{self.bottleneck} (waiting {self.wait_fraction:.0%} of the loop)"
        yield "the loop", times("startup", "wait", "consumer")
        yield "the work", times("fetch", "collate", "transfer")
        yield "lane", f"{self.lane}{detail}, {self.num_workers} workers"
        for cause, count in self.native_fallbacks.items():
            yield "not native", f"{count:,} batches: {cause}"
        yield "ring", f"{self.ring_bytes / 2**20:,.1f} MiB, pinning {self.pinning}"
        for reason, count in self.copied_batches.items():
            yield "copied off it", f"{count:,} batches: {reason}"
        if self.slowest_samples:
            slowest = [f"{index} ({took * 1e3:.3g} ms)" for index, took in self.slowest_samples]
            yield "slowest samples", ", ".join(slowest)
        if self.read_amplification is not None:
            cache = f"cache {self.cache_hits:,} hits, {self.cache_misses:,} misses"
            yield "reads", f"{self.read_amplification:.2f}x the bytes delivered; {cache}"
        for reason, count in self.refreshes.items():
            yield "workers renewed", f"{count}x: {reason}"
        if self.lookahead != "off":
            yield "loading ahead", self.lookahead
        for name, outcome in self.shortcuts.items():
            yield "shortcut", f"{name}: {outcome}"


def report(recorder: Recorder, ring_bytes: int, reads: Mapping[str, int] | None) -> Stats:
    stages = ("startup", "wait", "consumer", "fetch", "collate", "transfer")
    seconds = {stage: getattr(recorder, f"{stage}_s") for stage in stages}
    waited_s = seconds["startup"] + seconds["wait"]
    wait_fraction = waited_s / (waited_s + seconds["consumer"]) if waited_s else 0.0
    amplification = None
    if reads and reads["bytes_delivered"]:
        amplification = max(reads["bytes_read"], reads["bytes_decoded"]) / reads["bytes_delivered"]
    stats = Stats(
        batches=recorder.batches,
        wait_fraction=wait_fraction,
        bottleneck=_verdict(recorder, seconds, wait_fraction),
        advice="",
        seconds=seconds,
        slowest_samples=sorted(recorder.slowest.items(), key=lambda item: -item[1]),
        read_amplification=amplification,
        cache_hits=reads["cache_hits"] if reads else None,
        cache_misses=reads["cache_misses"] if reads else None,
        ring_bytes=ring_bytes,
        lane=recorder.lane,
        lane_detail=recorder.lane_detail,
        num_workers=recorder.workers,
        pinning=_pinning(recorder),
        worker_starts=recorder.starts.total(),
        refreshes={
            why: count for why, count in recorder.starts.most_common() if why != "first use"
        },
        shortcuts=dict(recorder.shortcuts),
        passes_loaded_ahead=recorder.passes_loaded_ahead,
        lookahead=_lookahead(recorder),
        copied_batches=dict(recorder.copied),
        native_fallbacks=dict(recorder.fallbacks.most_common()),
    )
    return dataclasses.replace(stats, advice=_advice(stats))


def _pinning(recorder: Recorder) -> str:
    in_place, total = recorder.pinned[""], recorder.pinned.total()
    if in_place == total:
        return "ring" if total else "off"
    reasons = "; ".join(reason for reason, _ in recorder.pinned.most_common() if reason)
    if not in_place:
        return f"copy ({reasons})"
    return f"ring, and copy for {total - in_place:,} of {total:,} batches ({reasons})"


def _lookahead(recorder: Recorder) -> str:
    right, wrong = recorder.passes_loaded_ahead, recorder.wrong_guesses
    parts = [f"{right} of {right + wrong} guesses were right"] if right + wrong else []
    parts += [f"not now: {recorder.lookahead_obstacle}"] if recorder.lookahead_obstacle else []
    return "; ".join(parts) or "off"


def _verdict(recorder: Recorder, seconds: dict[str, float], wait_fraction: float) -> str:
    if wait_fraction < _KEEPING_UP:
        return "consumer"
    if seconds["startup"] > seconds["wait"]:
        return "startup"
    stage = max(("fetch", "collate", "transfer"), key=seconds.__getitem__)
    recent = list(recorder.recent_work_s)
    if stage == "fetch" and len(recent) >= 4:
        # Most of the work went into a few batches, each far slower than the usual one.
        usual_s = statistics.median(recent)
        if sum(took for took in recent if took > 5 * usual_s + 0.005) > sum(recent) / 2:
            return "straggler"
    return stage


def _advice(stats: Stats) -> str:
    if not stats.batches:
        return "No batch has been loaded yet."
    if stats.bottleneck == "consumer":
        return "The loader keeps up: the time goes to the training step."
    if sum(stats.native_fallbacks.values()) > stats.batches / 4:
        return "Many batches are read on the loop's own thread: see native_fallbacks for why."
    if stats.bottleneck == "startup":
        if stats.refreshes:
            return f"Workers start again because {next(iter(stats.refreshes))}; remove that cause."
        return (
            "Starting up costs most: call loader.start() early, and keep one loader for all epochs."
        )
    if stats.bottleneck == "straggler":
        example = f", such as index {stats.slowest_samples[0][0]}" if stats.slowest_samples else ""
        return f"A few slow samples hold up the rest{example}: mend them, or pass in_order=False."
    if stats.bottleneck == "collate":
        return "collate_fn costs most: vectorise it, or add workers if there are idle CPUs."
    if stats.bottleneck == "transfer":
        return "Moving batches costs most: return tensors or arrays, not many Python objects."
    if (stats.read_amplification or 0) > _WASTEFUL_READS:
        return "Each sample costs a whole chunk: use ChunkShuffleSampler, or a larger Cache."
    if stats.num_workers < resources.cpus_per_rank():
        return 'Loading samples costs most, and there are CPUs to spare: try num_workers="auto".'
    if stats.lane == "native":
        return 'Reading and decoding cost most: num_workers="auto" helps if storage is slow.'
    return (
        'Loading samples costs most: try num_workers="auto" if __getitem__ waits on I/O, '
        "else make it cheaper or use ArrayDataset."
    )
