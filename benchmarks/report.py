"""The measurements as Markdown tables and a chart."""

import importlib.metadata
import itertools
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
ADVICE, AS_WRITTEN = "Taking the advice", "fastloader, as written"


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


def figures(grouped, processors=None):
    lines = []
    for name, rows in grouped.items():
        lines.append([f"**{name}**", "", "", "", (processors or {}).get(name, "")])
        lines += [[row.contender, row.result, row.spread, row.cpu, row.notes] for row in rows]
    header = ["contender", "median", "spread", "CPU", "notes"]
    return table(header, lines, ["---", "--:", "--:", "--:", "---"])


def _cells(block):
    """Of a table, without its header."""
    return [line[2:-2].split(" | ") for line in block.strip().splitlines()[2:]]


def _by_workload(figures_block):
    found = {}
    for cells in _cells(figures_block):
        if cells[0].startswith("**"):
            rows = found[cells[0].strip("*")] = []
        rows.append(cells)
    return found


def _workload_of(name, known):
    """A row of ratios may name a variant after its workload."""
    return name if name in known else next((w for w in known if name.startswith(f"{w} (")), None)


def _speeds(cells):
    """From a row of ratios: each kind's speed, as a multiple of the best torch's."""
    ours, peer, limit = (
        cell and float(re.match(r"[\d,.]+", cell)[0].replace(",", "")) for cell in cells[2:]
    )
    return {
        "fastloader": ours,
        "other": peer and ours / peer,
        "limit": limit and 100 * ours / limit,
    }


def chart(blocks, path):
    from matplotlib.figure import Figure

    known = _by_workload(blocks["figures"])
    rows = [
        (cells[0], _speeds(cells))
        for cells in _cells(blocks["ratios"])
        if cells[2] and known[_workload_of(cells[0], known)][1][1].endswith("/s")
    ]
    figure = Figure(figsize=(11, 1.2 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    marks = {"limit": ("|", "black", 220), "other": ("s", "darkorange", 30)}
    for kind, (marker, colour, size) in {"fastloader": ("o", "royalblue", 60), **marks}.items():
        points = [(speeds[kind], place) for place, (_, speeds) in enumerate(rows) if speeds[kind]]
        label = {"other": "best other peer", "limit": "physical limit"}.get(kind, kind)
        if points:
            axes.scatter(*zip(*points, strict=True), size, colour, marker=marker, label=label)
    axes.axvline(1, color="grey", label="torch at its best")
    axes.set_yticks(range(len(rows)), [name for name, _ in rows], fontsize=8)
    axes.set(xscale="log", xlabel="samples a second, as a multiple of torch at its best")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


_BLOCK = re.compile(r"(?s)(<!-- (\w+) -->\n)(.*?)(\n<!-- /\2 -->)")


def _with_rows(block, rows):
    return "\n".join([*block.splitlines()[:2], *(f"| {' | '.join(cells)} |" for cells in rows)])


def _merged(old, new):
    """The new tables, with the old rows of the workloads that were not measured."""
    known = _by_workload(old["figures"]) | _by_workload(new["figures"])
    by_workload = {name: [] for name in known}
    for block in (old["ratios"], new["ratios"]):
        named = [(_workload_of(cells[0], known), cells) for cells in _cells(block)]
        by_workload |= {w: [cells for name, cells in named if name == w] for w, _ in named}
    programs = {cells[0]: cells for blocks in (old, new) for cells in _cells(blocks["ordinary"])}
    machines = {
        line[2:].partition(",")[0]: line for b in (old, new) for line in b["machine"].splitlines()
    }
    in_use = {rows[0][-1] for rows in known.values()}
    return {
        "machine": "\n".join(line for name, line in machines.items() if name in in_use),
        "ordinary": _with_rows(new["ordinary"], programs.values()),
        "ratios": _with_rows(new["ratios"], itertools.chain(*by_workload.values())),
        "figures": _with_rows(new["figures"], itertools.chain(*known.values())),
    }


def write(runs, docs, keeps_others):
    grouped = workloads({name: rows for run in runs for name, rows in run["workloads"].items()})
    processors = {w: run["machine"].partition(",")[0] for run in runs for w in run["workloads"]}
    blocks = {
        "machine": "\n".join(f"- {line}" for line in dict.fromkeys(run["machine"] for run in runs)),
        "ordinary": ordinary(grouped),
        "ratios": ratios({name: rows for name, rows in grouped.items() if not is_ordinary(name)}),
        "figures": figures(grouped, processors),
    }
    pages = {page: page.read_text() for page in (docs / "performance.md", docs / "figures.md")}
    if keeps_others:
        old = {match[2]: match[3] for text in pages.values() for match in _BLOCK.finditer(text)}
        blocks = _merged(old, blocks)
    for page, text in pages.items():
        page.write_text(_BLOCK.sub(lambda match: match[1] + blocks[match[2]] + match[4], text))
    chart(blocks, docs / "performance.png")
