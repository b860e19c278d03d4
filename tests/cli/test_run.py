"""`fastloader run`. tests/frameworks/test_ranks.py has it under torchrun and Lightning's DDP."""

import json
import os
import signal
import subprocess
import sys

import pytest

from fastloader.cli import main

TRAIN = """
import sys
was_imported = "torch" in sys.modules
from torch.utils.data import DataLoader
import helper

if __name__ == "__main__":
    kept = DataLoader(range(6), batch_size=2, num_workers=2)
    unused = DataLoader([1])
    for epoch in range(9):
        list(kept)
        list(DataLoader([1, 2]))
    print(sys.argv[1:], type(kept).__module__, was_imported, helper.VALUE, sys.mark)
    sys.exit(3)
"""


def run(folder, *words, **variables):
    environment = {**os.environ, **variables}
    command = [sys.executable, "-m", "fastloader", "run", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_script_keeps_its_arguments_output_and_status(tmp_path):
    for name in ("code", "site"):
        (tmp_path / name).mkdir()
    (tmp_path / "code/train.py").write_text(TRAIN)
    (tmp_path / "code/helper.py").write_text("VALUE = 5")
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.mark = 'own site'")
    paths = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    words = ["--json", "-m", "--", "--help", "a b"]
    ended = run(tmp_path, "code/train.py", *words, PYTHONPATH=os.pathsep.join(paths))
    assert ended.returncode == 3, ended.stderr
    assert ended.stdout == f"{words} fastloader.loader False 5 own site\n"
    heading = "loader 1 (range, in order, 6 samples, batches of 2), first used at train.py:11"
    assert f"{heading}\nbatches          27" in ended.stderr
    assert "loader 10 (list, in order, 2 samples, batches of 1), first used at" in ended.stderr
    assert ended.stderr.count("bottleneck") <= 6


@pytest.mark.slow
def test_loaders_that_one_line_uses_are_told_apart_and_advised_once_gone(tmp_path):
    (tmp_path / "fit.py").write_text(
        "import time\n"
        "from torch.utils.data import DataLoader\n"
        "class Slow(list):\n"
        "    def __getitem__(self, index): return time.sleep(0.01) or index\n"
        "def fit(*loaders): [list(loader) for loader in loaders]\n"
        "fit(DataLoader(Slow(range(7))), DataLoader(Slow(range(40)), 2, shuffle=True))\n"
    )
    loaders = json.loads(run(tmp_path, "--json", "fit.py").stdout)["loaders"]
    facts = [[it[name] for name in ("first_used", "order", "samples")] for it in loaders]
    assert facts == [[1, "in order", 7], [2, "shuffled", 40]]
    assert loaders[1]["stats"]["remedies"][0]["line"].startswith("num_workers=")


@pytest.mark.slow
def test_each_loader_that_it_could_not_reach_is_named(tmp_path):
    (tmp_path / "fit.py").write_text(
        "from torch.utils.data import DataLoader, dataloader\n"
        "class Own(DataLoader):\n"
        "    def __iter__(self): return dataloader._SingleProcessDataLoaderIter(self)\n"
        "list(Own([1])), list(Own([2])), list(DataLoader([1]))\n"
        "dataloader._BaseDataLoaderIter._reset = lambda *_: None\n"
        "list(DataLoader([1]))\n"
    )
    lines = run(tmp_path, "fit.py").stderr.splitlines()
    assert [line.partition("not reached: ")[2] for line in lines if "not reached" in line] == [
        "__main__.Own, used at fit.py:3: it builds its iterator itself",
        "fastloader.loader.DataLoader, used at fit.py:6: "
        "__main__ has replaced torch's _BaseDataLoaderIter._reset",
    ]
    assert sum("first used at" in line for line in lines) == 1


@pytest.mark.slow
def test_a_module_that_raises_has_its_own_traceback_and_a_report(tmp_path):
    (tmp_path / "package").mkdir()
    source = "import fastloader\nlist(fastloader.DataLoader(range(4)))\nraise KeyError('lost')"
    (tmp_path / "package/__main__.py").write_text(source)
    ended = run(tmp_path, "--json", "-m", "package")
    assert ended.returncode == 1
    assert "KeyError: 'lost'" in ended.stderr and "fastloader/cli" not in ended.stderr
    (loader,) = json.loads(ended.stdout)["loaders"]
    assert (loader["used_at"], loader["stats"]["batches"]) == ("__main__.py:2", 4)


@pytest.mark.slow
def test_a_signal_is_the_scripts_own(tmp_path):
    (tmp_path / "die.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert run(tmp_path, "die.py").returncode == -signal.SIGTERM


@pytest.mark.slow
def test_it_says_so_when_no_loader_was_used(tmp_path):
    (tmp_path / "idle.py").write_text("import torch")
    ended = run(tmp_path, "idle.py")
    assert ended.returncode == 0 and "no DataLoader" in ended.stderr


@pytest.mark.parametrize(
    ("words", "cause"), [(["missing.py"], "missing.py"), (["-m", "no_such.x"], "no module named")]
)
def test_a_missing_script_is_one_line(words, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", *words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_no_script_is_a_misuse(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run"])
    assert "name a script" in capsys.readouterr().err
