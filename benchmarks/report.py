"""pytest-benchmark's results as Markdown tables and a chart."""

import importlib.metadata
import re
from dataclasses import dataclass

import psutil

PACKAGES = "torch numpy h5py zarr torchdata spdl grain tensorstore"


@dataclass
class Row:
    contender: str
    stats: dict
    samples: int | None
    notes: str

    @property
    def speed(self):
        return (self.samples or 1) / self.stats["median"]

    @property
    def kind(self):
        first_word = re.match(r"\w+", self.contender)[0]
        return first_word if first_word in ("fastloader", "torch", "limit") else "other"

    @property
    def result(self):
        if self.samples:
            return f"{rounded(self.speed)} /s"
        return f"{rounded(self.stats['median'] * 1e3)} ms"

    @property
    def spread(self):
        if self.stats["rounds"] == 1:
            return "1 round"
        return f"±{(self.stats['max'] - self.stats['min']) / 2 / self.stats['median']:.0%}"


def rounded(value):
    return f"{float(f'{value:.3g}'):,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def package_versions():
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    return {name: installed[name] for name in PACKAGES.split() if name in installed}


def workloads(entries):
    grouped = {}
    for entry in entries:
        extra = entry["extra_info"]
        row = Row(extra["contender"], entry["stats"], extra["samples"], extra.get("notes", ""))
        grouped.setdefault(entry["group"], []).append(row)
    return {name: sorted(rows, key=lambda row: -row.speed) for name, rows in grouped.items()}


def comparisons(grouped):
    """Each of fastloader's rows, with the fastest row of every other kind."""
    for name, rows in grouped.items():
        best = {row.kind: row for row in reversed(rows)}
        ours = [row for row in rows if row.kind == "fastloader"]
        for row in ours if len(ours) < len(rows) else []:
            variant = row.contender.removeprefix("fastloader").strip(", ") or "default"
            yield f"{name} ({variant})" if len(ours) > 1 else name, row, best


def table(header, rows, alignment):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, alignment, *rows])


def ratios(grouped):
    def against(row, other):
        return f"{rounded(row.speed / other.speed)}x" if other else ""

    lines = []
    for name, row, best in comparisons(grouped):
        peer, limit = best.get("other"), best.get("limit")
        versus_peer = f"{against(row, peer)} ({peer.contender.partition(',')[0]})" if peer else ""
        of_limit = f"{row.speed / limit.speed:.0%}" if limit else ""
        lines.append([name, against(row, best.get("torch")), versus_peer, of_limit])
    header = ["workload", "against the best torch", "against the best other", "of the limit"]
    return table(header, lines, ["---", "--:", "--:", "--:"])


def figures(grouped):
    lines = []
    for name, rows in grouped.items():
        lines.append([f"**{name}**", "", "", ""])
        lines += [[row.contender, row.result, row.spread, row.notes] for row in rows]
    return table(["contender", "median", "spread", "notes"], lines, ["---", "--:", "--:", "---"])


def machine(run):
    info = run["machine_info"]
    versions = ", ".join(f"{name} {version}" for name, version in info["packages"].items())
    return (
        f"{info['cpu']['brand_raw']}, {info['cpu']['count']} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {info['system']}. "
        f"Python {info['python_version']}, {versions}."
    )


def chart(grouped, path):
    from matplotlib.figure import Figure

    rows = [entry for entry in comparisons(grouped) if entry[1].samples and "torch" in entry[2]]
    figure = Figure(figsize=(11, 1.2 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    marks = {"limit": ("|", "black", 220), "other": ("s", "darkorange", 30)}
    for kind, (marker, colour, size) in {"fastloader": ("o", "royalblue", 60), **marks}.items():
        points = [
            ((row if kind == "fastloader" else best[kind]).speed / best["torch"].speed, place)
            for place, (_, row, best) in enumerate(rows)
            if kind in best
        ]
        label = {"other": "best other peer", "limit": "physical limit"}.get(kind, kind)
        if points:
            axes.scatter(*zip(*points, strict=True), size, colour, marker=marker, label=label)
    axes.axvline(1, color="grey", label="best torch")
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows], fontsize=8)
    axes.set(xscale="log", xlabel="samples a second, as a multiple of the best torch")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def write(runs, docs):
    """Replaces what stands between each pair of `<!-- name -->` and `<!-- /name -->` lines."""
    grouped = workloads([entry for run in runs for entry in run["benchmarks"]])
    page = docs / "performance.md"
    text = page.read_text()
    blocks = {"machine": machine(runs[0]), "ratios": ratios(grouped), "figures": figures(grouped)}
    for name, block in blocks.items():
        before, opening, rest = text.partition(f"<!-- {name} -->\n")
        text = before + opening + block + "\n" + rest[rest.index(f"<!-- /{name} -->") :]
    page.write_text(text)
    chart(grouped, docs / "performance.png")
