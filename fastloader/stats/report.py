"""`loader.stats()`: the totals, a verdict, and the advice."""

import dataclasses
import html
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastloader.contract.pickles import storable
from fastloader.stats.recorder import PassStart, Recorder
from fastloader.stats.remedy import Remedy
from fastloader.stats.totals import Totals

_LOOP = ("startup", "wait", "consumer", "gpu", "loop_gc")
_SHOWN_FROM_S = 0.005


class Diagnosis(NamedTuple):
    bottleneck: str
    advice: str
    remedies: list[Remedy]


@storable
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
    remedies: list[Remedy] = dataclasses.field(default_factory=list)
    pass_starts: list[PassStart] = dataclasses.field(default_factory=list)
    held_bytes: dict[str, int] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in the fields that an earlier release did not have."""
        vars(self).update(shortcuts={}, copied_batches={}, native_fallbacks={}, held_bytes={})
        vars(self).update(passes_loaded_ahead=0, lookahead="", remedies=[], pass_starts=[])
        vars(self).update(state)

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
            shown = [
                *names[:3],
                *(it for it in names[3:] if self.seconds.get(it, 0) >= _SHOWN_FROM_S),
            ]
            return ", ".join(f"{name} {self.seconds[name]:.2f} s" for name in shown)

        detail = f" ({self.lane_detail})" if self.lane_detail else ""
        yield "batches", f"{self.batches:,}"
        yield "bottleneck", f"{self.bottleneck} (waiting {self.wait_fraction:.0%} of the loop)"
        yield "the loop", times(*_LOOP)
        yield "the work", times("fetch", "collate", "transfer", "gc")
        yield "lane", f"{self.lane}{detail}, {self.num_workers} workers"
        for cause, count in self.native_fallbacks.items():
            yield "not native", f"{count:,} batches: {cause}"
        yield "ring", f"{self.ring_bytes / 2**20:,.1f} MiB, pinning {self.pinning}"
        held = (it for it in self.held_bytes.items() if it[0] != "ring" and it[1] >= 2**20)
        if sizes := [f"{kind} {size_bytes / 2**20:,.0f} MiB" for kind, size_bytes in held]:
            yield "also holds", ", ".join(sizes)
        for reason, count in self.copied_batches.items():
            yield "copied off it", f"{count:,} batches: {reason}"
        if self.slowest_samples:
            slowest = [f"{index} ({took * 1e3:.3g} ms)" for index, took in self.slowest_samples]
            yield "slowest samples", ", ".join(slowest)
        if self.read_amplification is not None:
            cache = f"cache {self.cache_hits:,} hits, {self.cache_misses:,} misses"
            yield "reads", f"{self.read_amplification:.2f}x the bytes delivered; {cache}"
        if ways := Counter(start.way for start in self.pass_starts):
            yield "passes' workers", ", ".join(f"{count:,} {way}" for way, count in ways.items())
        for reason, count in self.refreshes.items():
            yield "workers renewed", f"{count}x: {reason}"
        if self.lookahead != "off":
            yield "loading ahead", self.lookahead
        for name, outcome in self.shortcuts.items():
            yield "shortcut", f"{name}: {outcome}"
        for remedy in map(str, self.remedies):
            if not self.advice.startswith(remedy):
                yield "also", remedy


def report(
    recorder: Recorder, totals: Totals, held_bytes: dict[str, int], diagnosis: Diagnosis
) -> Stats:
    reads, amplification = totals.reads, None
    if reads["bytes_delivered"]:
        amplification = max(reads["bytes_read"], reads["bytes_decoded"]) / reads["bytes_delivered"]
    return Stats(
        batches=totals.batches,
        wait_fraction=totals.wait_fraction,
        **diagnosis._asdict(),
        seconds={
            **{part: getattr(totals, f"{part}_s") for part in (*_LOOP, "fetch", "collate", "gc")},
            "transfer": totals.pack_s + totals.unpack_s,
        },
        slowest_samples=sorted(recorder.slowest.items(), key=lambda item: -item[1]),
        read_amplification=amplification,
        cache_hits=reads["cache_hits"] if reads else None,
        cache_misses=reads["cache_misses"] if reads else None,
        ring_bytes=held_bytes.get("ring", 0),
        held_bytes=held_bytes,
        lane=recorder.lane,
        lane_detail=recorder.lane_detail,
        num_workers=recorder.workers,
        pinning=_pinning(recorder),
        worker_starts=recorder.starts.total(),
        refreshes=recorder.refreshes(),
        pass_starts=list(recorder.pass_starts),
        shortcuts=dict(recorder.shortcuts),
        passes_loaded_ahead=recorder.passes_loaded_ahead,
        lookahead=_lookahead(recorder),
        copied_batches=dict(recorder.copied),
        native_fallbacks=dict(recorder.fallbacks.most_common()),
    )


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
