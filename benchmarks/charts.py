"""The charts, drawn from the cells of the tables so that the two cannot disagree."""

import re

from harness import AS_RUN
from matplotlib.figure import Figure


def _number(cell):
    return cell and float(re.match(r"[\d,.]+", cell)[0].replace(",", ""))


def _finish(axes, names, label):
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set(xscale="log", xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.grid(axis="x", alpha=0.3)


def draw_ordinary(rows, path):
    figure = Figure(figsize=(11, 1.8 + 0.36 * len(rows)), layout="constrained")
    panels = {  # With the column of each peer.
        "The first batch of a later epoch": {AS_RUN: 3, "torch, with persistent workers": 4},
        "Whole epochs": {AS_RUN: 6, "torch at its best": 8},
    }
    looks = (-0.2, "lightsteelblue"), (0.2, "royalblue")
    for axes, title in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        axes.use_sticky_edges = False
        for (peer, column), (shift, colour) in zip(panels[title].items(), looks, strict=True):
            places = [place + shift for place in range(len(rows))]
            widths = [_number(cells[column]) - 1 for cells in rows]
            bars = axes.barh(places, widths, 0.4, left=1, color=colour, label=f"against {peer}")
            axes.bar_label(bars, [cells[column] for cells in rows], padding=2, fontsize=7)
        _finish(axes, [cells[0] for cells in rows], "times as fast, with only the import changed")
        axes.axvline(1, color="grey")
        axes.margins(x=0.12)
        axes.legend(title=title, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    figure.savefig(path, dpi=90)


def _speeds(cells):
    """From a row of ratios: each kind's speed, as a multiple of the best torch's."""
    ours, peer, limit = map(_number, cells[2:5])
    return ours, peer and ours / peer, limit and 100 * ours / limit


def draw_ratios(rows, path):
    figure = Figure(figsize=(14, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    marks = {
        "fastloader": ("o", "royalblue", 60),
        "best other peer": ("s", "darkorange", 30),
        "physical limit": ("|", "black", 220),
    }
    by_kind = zip(*map(_speeds, rows), strict=True)
    for (label, (marker, colour, size)), speeds in zip(marks.items(), by_kind, strict=True):
        if points := [(speed, place) for place, speed in enumerate(speeds) if speed]:
            axes.scatter(*zip(*points, strict=True), size, colour, marker=marker, label=label)
    axes.axvline(1, color="grey", label="torch at its best")
    names = [cells[0].replace("; ", "\n") for cells in rows]
    _finish(axes, names, "samples a second, as a multiple of torch at its best")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
