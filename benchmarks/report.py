"""The measurements as Markdown tables."""

import importlib.metadata
import os
import platform
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import AS_RUN

PACKAGES = "torch torchvision numpy h5py zarr torchdata spdl grain tensorstore webdataset"
PACKAGES += " pillow albumentations nvidia-dali-cuda120 datasets pyarrow transformers"
# These get tables of their own. A workload of theirs is "<one of these>: <name>".
FIRST_BATCH, WHOLE_EPOCHS = "A later epoch's first batch", "Whole epochs"
PROJECT = "A project's epochs"
CACHED, WITHOUT_CACHE = "With a cache", "fastloader, without a cache"
FIRST_WITH, FIRST_WITHOUT = "fastloader, first epoch", "fastloader, first epoch without a cache"
ADVICE, AS_WRITTEN = "Taking the advice", "fastloader, as written"
_AGAINST = ["torch as people run it", "persistent"]
_EPOCHS = ["epochs", *_AGAINST, "torch at its best", "memory"]


@dataclass
class Row:
    contender: str
    seconds: list
    cpu_s: list
    samples: int | None
    notes: str
    memory_bytes: int

    @property
    def speeds(self):
        return [(self.samples or 1) / seconds for seconds in self.seconds]

    @property
    def kind(self):
        first_word = re.match(r"\w+", self.contender)[0]
        return first_word if first_word in ("fastloader", "torch", "limit") else "other"

    @property
    def result(self):
        if self.samples:
            return f"{rounded(statistics.median(self.speeds))} /s"
        return f"{rounded(statistics.median(self.seconds) * 1e3)} ms"

    @property
    def cpu(self):
        cpu_s = statistics.median(self.cpu_s)
        return f"{rounded(cpu_s / self.samples * 1e6)} µs" if self.samples else f"{cpu_s:.3f} s"

    @property
    def memory(self):
        return f"{self.memory_bytes >> 20:,} MiB" if self.memory_bytes else ""

    @property
    def spread(self):
        if len(self.seconds) == 1:
            return "1 round"
        return (
            f"±{(max(self.seconds) - min(self.seconds)) / 2 / statistics.median(self.seconds):.0%}"
        )

    def over(self, other):
        """How many times as fast, as the median of the rounds."""
        pairs = zip(self.speeds, other.speeds, strict=True)
        return statistics.median(mine / theirs for mine, theirs in pairs)


def rounded(value):
    return f"{float(f'{value:.3g}'):,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def machine():
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed]
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}. "
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )


def workloads(measured):
    return {
        name: sorted((Row(**row) for row in rows), key=lambda row: -statistics.median(row.speeds))
        for name, rows in measured.items()
    }


def rivals(row, rows):
    """Of each kind, the row against which this one does worst."""
    found = {other.kind: other for other in sorted(rows, key=row.over, reverse=True)}
    as_run = [other for other in rows if other.contender.startswith(AS_RUN)]
    return found | ({AS_RUN: as_run[0]} if as_run else {})


def has_own_table(workload):
    return workload.partition(": ")[0] in (FIRST_BATCH, WHOLE_EPOCHS, PROJECT, CACHED, ADVICE)


def comparisons(grouped):
    for name, rows in grouped.items():
        ours = [row for row in rows if row.kind == "fastloader"]
        for row in ours if len(ours) < len(rows) else []:
            variant = row.contender.removeprefix("fastloader").strip(", ") or "default"
            yield f"{name} ({variant})" if len(ours) > 1 else name, row, rivals(row, rows)


def table(header, rows, alignment):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, alignment, *rows])


def times(row, other):
    return f"{rounded(row.over(other))}x" if other else ""


def memory_times(row, other):
    is_known = other and other.memory_bytes
    return f"{row.memory_bytes / other.memory_bytes:.2f}x" if is_known else ""


def ratios(grouped):
    lines = []
    for name, row, best in comparisons(grouped):
        peer, limit = best.get("other"), best.get("limit")
        versus_peer = f"{times(row, peer)} ({peer.contender.partition(',')[0]})" if peer else ""
        versus_torch = times(row, best.get(AS_RUN)), times(row, best.get("torch"))
        share = f"{row.over(limit):.0%}" if limit else ""
        memory = memory_times(row, best.get(AS_RUN) or best.get("torch"))
        lines.append([name, *versus_torch, versus_peer, share, memory])
    header = ["workload", "torch as people run it", "torch at its best", "the best other", "limit"]
    return table([*header, "memory"], lines, ["---", *["--:"] * 5])


def _program_cells(rows):
    (ours,) = (row for row in rows if row.contender == "fastloader")
    persistent = min((row for row in rows if "persistent" in row.contender), key=ours.over)
    best = rivals(ours, rows)
    return ours, [ours.result, *(times(ours, it) for it in (best[AS_RUN], persistent))], best


def _epoch_cells(rows):
    ours, cells, best = _program_cells(rows)
    return ours, [*cells, times(ours, best["torch"]), memory_times(ours, best[AS_RUN])]


def _named(grouped, kind):
    return {w.partition(": ")[2]: rows for w, rows in grouped.items() if w.startswith(f"{kind}: ")}


def ordinary(grouped):
    lines = []
    for name, rows in _named(grouped, FIRST_BATCH).items():
        ours, first, _ = _program_cells(rows)
        _, whole = _epoch_cells(grouped[f"{WHOLE_EPOCHS}: {name}"])
        lines.append([name, ours.notes, *first, *whole])
    header = ["program", "workers", "first batch", *_AGAINST, *_EPOCHS]
    return table(header, lines, ["---", "---", *["--:"] * 8])


def projects(grouped):
    lines = []
    for name, rows in _named(grouped, PROJECT).items():
        ours, cells = _epoch_cells(rows)
        lines.append([name, ours.notes, *cells])
    return table(["pipeline", "workers", *_EPOCHS], lines, ["---", "---", *["--:"] * 5])


def cached(grouped):
    lines = []
    for name, rows in _named(grouped, CACHED).items():
        by_name = {row.contender: row for row in rows}
        ours, best = by_name["fastloader"], rivals(by_name["fastloader"], rows)
        gains = [times(row, best["torch"]) for row in (ours, by_name[WITHOUT_CACHE])]
        first = f"{by_name[FIRST_WITHOUT].over(by_name[FIRST_WITH]) - 1:+.0%}"
        lines.append([name, ours.result, *gains, first, ours.notes.partition(", ")[0]])
    header = [
        "job",
        "epochs",
        "against persistent torch",
        "without `cache=`",
        "first epoch",
        "kept",
    ]
    return table(header, lines, ["---", *["--:"] * 5])


def advice(grouped):
    lines = []
    for workload, rows in grouped.items():
        if workload.startswith(f"{ADVICE}: "):
            name = workload.partition(": ")[2]
            (as_written,) = (row for row in rows if row.contender == AS_WRITTEN)
            lines += [
                [name, row.contender.partition(" with ")[2], row.notes, times(row, as_written)]
                for row in rows
                if row is not as_written
            ] or [[name, as_written.notes, "", ""]]
    return table(["program", "advice", "said", "measured"], lines, ["---", "---", "--:", "--:"])


def figures(grouped, processors=None):
    lines = []
    for name, rows in grouped.items():
        lines.append([f"**{name}**", "", "", "", "", (processors or {}).get(name, "")])
        lines += [
            [row.contender, row.result, row.spread, row.cpu, row.memory, row.notes] for row in rows
        ]
    header = ["contender", "median", "spread", "CPU", "memory", "notes"]
    return table(header, lines, ["---", *["--:"] * 4, "---"])
