"""The docs against the product."""

import inspect
import re
from pathlib import Path

import pytest
from loader_kit import run_script

import fastloader

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The blocks on other pages are fragments, which need the reader's own files and models.
WHOLE_PROGRAMS = ["README.md", "moving-from-torch.md", "reuse.md", "memory.md", "why-slow.md"]
WHOLE_PROGRAMS += ["shortcuts.md", "loading-once.md"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name in WHOLE_PROGRAMS], ids=lambda p: p.name
)
def test_the_code_blocks_run(page, tmp_path):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
    assert blocks
    for block in blocks:
        run_script(tmp_path, block)


def test_links_lead_somewhere():
    links = [
        (page, to) for page in PAGES for to in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    ]
    assert links and [(page, to) for page, to in links if not (page.parent / to).exists()] == []


@pytest.mark.parametrize("name", fastloader.__all__)
def test_the_reference_has_every_name_and_its_arguments(name):
    reference = (ROOT / "docs/api.md").read_text()
    if name in ("Array", "DataLoader"):
        assert f"`{name}`" in reference
        return
    documented = re.search(rf"`{name}\((.*?)\)`", reference)[1]
    parameters = inspect.signature(getattr(fastloader, name)).parameters
    assert re.findall(r"(?:^|, )\**(\w+)", documented) == list(parameters)


def test_the_stub_has_every_name_of_the_extension():
    stub = (ROOT / "fastloader/_core.pyi").read_text()
    names = {name for name in vars(fastloader._core) if not name.startswith("_")}
    assert set(re.findall(r"(?m)^(?:class |def )?(\w+)[:(]", stub)) == names
