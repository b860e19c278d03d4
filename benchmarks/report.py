"""The measurements as Markdown tables and a chart."""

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
PACKAGES += " pillow albumentations nvidia-dali-cuda120"
# The ordinary programs get a table of their own. A workload of theirs is "<one of these>: <name>".
FIRST_BATCH, WHOLE_EPOCHS = "A later epoch's first batch", "Whole epochs"


@dataclass
class Row:
    contender: str
    seconds: list
    cpu_s: list
    samples: int | None
    notes: str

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


def is_ordinary(workload):
    return workload.startswith((f"{FIRST_BATCH}: ", f"{WHOLE_EPOCHS}: "))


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


def ratios(grouped):
    lines = []
    for name, row, best in comparisons(grouped):
        peer, limit = best.get("other"), best.get("limit")
        versus_peer = f"{times(row, peer)} ({peer.contender.partition(',')[0]})" if peer else ""
        versus_torch = times(row, best.get(AS_RUN)), times(row, best.get("torch"))
        lines.append([name, *versus_torch, versus_peer, f"{row.over(limit):.0%}" if limit else ""])
    header = ["workload", "torch as people run it", "torch at its best", "the best other", "limit"]
    return table(header, lines, ["---", *["--:"] * 4])


def ordinary(grouped):
    def cells(workload):
        rows = grouped[workload]
        (ours,) = (row for row in rows if row.contender == "fastloader")
        persistent = min((row for row in rows if "persistent" in row.contender), key=ours.over)
        best = rivals(ours, rows)
        return ours, [ours.result, *(times(ours, it) for it in (best[AS_RUN], persistent))], best

    lines = []
    for name in [w.partition(": ")[2] for w in grouped if w.startswith(f"{FIRST_BATCH}: ")]:
        ours, first, _ = cells(f"{FIRST_BATCH}: {name}")
        whole_epochs, whole, best = cells(f"{WHOLE_EPOCHS}: {name}")
        lines.append([name, ours.notes, *first, *whole, times(whole_epochs, best["torch"])])
    against = ["torch as people run it", "persistent"]
    header = [
        "program",
        "workers",
        "first batch",
        *against,
        "epochs",
        *against,
        "torch at its best",
    ]
    return table(header, lines, ["---", "---", *["--:"] * 7])


def figures(grouped):
    lines = []
    for name, rows in grouped.items():
        lines.append([f"**{name}**", "", "", "", ""])
        lines += [[row.contender, row.result, row.spread, row.cpu, row.notes] for row in rows]
    header = ["contender", "median", "spread", "CPU", "notes"]
    return table(header, lines, ["---", "--:", "--:", "--:", "---"])


def chart(grouped, path):
    from matplotlib.figure import Figure

    rows = [entry for entry in comparisons(grouped) if entry[1].samples and "torch" in entry[2]]
    figure = Figure(figsize=(11, 1.2 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    marks = {"limit": ("|", "black", 220), "other": ("s", "darkorange", 30)}
    for kind, (marker, colour, size) in {"fastloader": ("o", "royalblue", 60), **marks}.items():
        points = [
            ((row if kind == "fastloader" else best[kind]).over(best["torch"]), place)
            for place, (_, row, best) in enumerate(rows)
            if kind in best
        ]
        label = {"other": "best other peer", "limit": "physical limit"}.get(kind, kind)
        if points:
            axes.scatter(*zip(*points, strict=True), size, colour, marker=marker, label=label)
    axes.axvline(1, color="grey", label="torch at its best")
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows], fontsize=8)
    axes.set(xscale="log", xlabel="samples a second, as a multiple of torch at its best")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def _replace_blocks(page, blocks):
    """Replaces what stands between each pair of `<!-- name -->` and `<!-- /name -->` lines."""
    text = page.read_text()
    for name, block in blocks.items():
        before, opening, rest = text.partition(f"<!-- {name} -->\n")
        text = before + opening + block + "\n" + rest[rest.index(f"<!-- /{name} -->") :]
    page.write_text(text)


def write(runs, docs):
    grouped = workloads({name: rows for run in runs for name, rows in run["workloads"].items()})
    others = {name: rows for name, rows in grouped.items() if not is_ordinary(name)}
    blocks = {
        "machine": runs[0]["machine"],
        "ordinary": ordinary(grouped),
        "ratios": ratios(others),
    }
    _replace_blocks(docs / "performance.md", blocks)
    _replace_blocks(docs / "figures.md", {"figures": figures(grouped)})
    chart(others, docs / "performance.png")
