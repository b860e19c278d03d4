"""Follows each recipe of docs/architecture.md, and sees that it does what the page says."""

import re
import sys
from pathlib import Path

import pytest
import torch
from loader_kit import Calls, run_script, same_as_torch

import fastloader
from fastloader.advice import diagnosis
from fastloader.shortcuts import choice
from fastloader.stats.remedy import Remedy

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")


def code_under(heading):
    return re.search(rf"(?s)### {heading}\n.*?```python\n(.*?)```", PAGE)[1]


@pytest.mark.parametrize(
    "lane",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "worker_mode": "thread"},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_shortcut_is_one_module_and_one_row(lane, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(code_under("Adding a shortcut"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "counting", raising=False)
    monkeypatch.setattr(choice, "ROWS", [*choice.ROWS, choice.Row("range", "torch", "counting")])
    ours = {"worker_mode": lane.get("worker_mode", "auto")}
    torchs = {name: value for name, value in lane.items() if name not in ours}

    def program(make):
        return list(make(range(3, 90, 7), batch_sampler=[[4, 0], [-1, 2], [5]], **torchs))

    with same_as_torch(program, **ours) as loader:
        assert loader.stats().shortcuts["range"] == "used in part: an index is unusual"
        loader.collate_fn = list
        assert next(iter(loader)) == [31, 3]
        assert "not default_collate's" in loader.stats().shortcuts["range"]


def test_a_remedy_is_one_function_and_one_name(monkeypatch):
    def remedy(evidence):
        return Remedy(
            f"{evidence.totals.batches} batches were slow.", "drop_last=True", "argument", 99
        )

    monkeypatch.setattr(diagnosis, "_REMEDIES", [[remedy], *diagnosis._REMEDIES])
    loader = fastloader.DataLoader(Calls(lambda index: torch.rand(500, 500).sum(), 6), 2)
    list(loader)
    assert loader.stats().advice.startswith("3 batches were slow.")


@pytest.mark.posix
@pytest.mark.needs("xxhash")
@pytest.mark.parametrize(("row", "way"), [("", "new"), ("xxhash", "kept")])
def test_a_library_is_trusted_by_one_row(row, way, tmp_path):
    script = f"""
        import fastloader, xxhash
        from fastloader.reuse import libraries

        libraries.TRUSTED[{row!r}] = libraries.Library()
        libraries.library_of.cache_clear()

        def collate(samples):
            return xxhash.xxh32_intdigest(bytes(samples))

        loader = fastloader.DataLoader(
            range(8), 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        )
        assert list(loader) == list(loader)
        print(loader.stats().pass_starts[-1].way)
    """
    assert run_script(tmp_path, script).strip() == way
