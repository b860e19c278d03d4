"""Writes the tables into the docs, between their marks, and draws the charts from them."""

import itertools
import re

import charts
import report

_BLOCK = re.compile(r"(?s)(<!-- (\w+) -->\n)(.*?)(\n<!-- /\2 -->)")


def _cells(block):
    """Of a table, without its header."""
    return [line[2:-2].split(" | ") for line in block.strip().splitlines()[2:]]


def _with_rows(block, groups):
    rows = itertools.chain(*groups.values())
    return "\n".join([*block.splitlines()[:2], *(f"| {' | '.join(cells)} |" for cells in rows)])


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


def _grouped(block, key=lambda name: name):
    found = {}
    for cells in _cells(block):
        found.setdefault(key(cells[0]), []).append(cells)
    return found


def _merged(old, new):
    """The new tables, with the old rows of the workloads that were not measured."""
    known = _by_workload(old["figures"]) | _by_workload(new["figures"])
    machines = {
        line[2:].partition(",")[0]: line for b in (old, new) for line in b["machine"].splitlines()
    }
    in_use = {rows[0][-1] for rows in known.values()}

    def renewed(name, *key):
        return _with_rows(new[name], _grouped(old[name], *key) | _grouped(new[name], *key))

    return {
        "machine": "\n".join(line for name, line in machines.items() if name in in_use),
        "ordinary": renewed("ordinary"),
        "projects": renewed("projects"),
        "cached": renewed("cached"),
        "advice": renewed("advice"),
        "ratios": renewed("ratios", lambda name: _workload_of(name, known)),
        "figures": _with_rows(new["figures"], known),
    }


def _rates(blocks):
    """The rows of ratios that compare samples a second with torch's."""
    known = _by_workload(blocks["figures"])
    return [
        cells
        for cells in _cells(blocks["ratios"])
        if cells[2] and known[_workload_of(cells[0], known)][1][1].endswith("/s")
    ]


def write(runs, docs, keeps_others):
    grouped = report.workloads({w: rows for run in runs for w, rows in run["workloads"].items()})
    processors = {w: run["machine"].partition(",")[0] for run in runs for w in run["workloads"]}
    others = {name: rows for name, rows in grouped.items() if not report.has_own_table(name)}
    timed = {name: rows for name, rows in grouped.items() if not name.startswith(report.ADVICE)}
    blocks = {
        "machine": "\n".join(f"- {line}" for line in dict.fromkeys(run["machine"] for run in runs)),
        "ordinary": report.ordinary(grouped),
        "projects": report.projects(grouped),
        "cached": report.cached(grouped),
        "advice": report.advice(grouped),
        "ratios": report.ratios(others),
        "figures": report.figures(timed, processors),
    }
    pages = {page: page.read_text() for page in (docs / "performance.md", docs / "figures.md")}
    if keeps_others:
        old = {match[2]: match[3] for text in pages.values() for match in _BLOCK.finditer(text)}
        blocks = _merged(old, blocks)
    for page, text in pages.items():
        page.write_text(_BLOCK.sub(lambda match: match[1] + blocks[match[2]] + match[4], text))
    charts.draw_ordinary(_cells(blocks["ordinary"]), docs / "performance.png")
    charts.draw_ratios(_rates(blocks), docs / "figures.png")
