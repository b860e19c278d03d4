"""Prints results on standard output, and progress on standard error."""

import json
import shutil
import sys
from collections.abc import Sequence
from typing import Any


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def table(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Aligns the first `text_columns` to the left, and the figures to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


class Progress:
    """Says which step is under way: on one line of a terminal, or a line each in a log."""

    def __init__(self, steps: int) -> None:
        self._steps, self._begun = steps, 0
        self._rewrites = sys.stderr.isatty()

    def step(self, text: str) -> None:
        self._begun += 1
        line = f"[{self._begun}/{self._steps}] {text}"
        if self._rewrites:
            line = f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}"
        print(line, end="" if self._rewrites else "\n", file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._rewrites:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
