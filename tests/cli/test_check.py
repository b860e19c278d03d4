"""`fastloader check` on this machine, and on ones with something broken."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from fastloader.cli import main, probes


def check(tmp_path, *arguments, startup="", **environment):
    """`startup` runs in each Python process first, to break something."""
    (tmp_path / "sitecustomize.py").write_text(startup)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "fastloader", "check", "--json", *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": paths, **environment},
    )
    report = json.loads(done.stdout)
    assert report["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    return done.returncode, {it["name"]: (it["result"], it["detail"]) for it in report["checks"]}


@pytest.mark.slow
def test_everything_that_is_installed_works(tmp_path):
    status, found = check(tmp_path)
    optional = ("zarr", "torchvision", "lightning", "accelerate", "keras")
    absent = {name for name in optional if not find_spec(name)}
    absent |= set() if torch.cuda.is_available() else {"gpu"}
    wanted = {name: "not here" if name in absent else "works" for name in probes.PROBES}
    assert {name: result for name, (result, _) in found.items()} == wanted, found
    assert status == 0


@pytest.mark.slow
@pytest.mark.posix  # On Windows the wheel has libdeflate.
def test_what_gives_way_is_named_with_its_cause(tmp_path):
    startup = """
import concurrent.futures.thread as threads, sys
sys.modules["deflate"] = None
construct = threads.ThreadPoolExecutor.__init__
threads.ThreadPoolExecutor.__init__ = lambda it, *a: construct(it, *a) or delattr(it, "_threads")
import fastloader.system
fastloader.system.DEFLATE_LIBRARIES = ()
"""
    names = "internals", "codecs", "h5py"
    status, found = check(tmp_path, *names, startup=startup, FASTLOADER_SHORTCUTS="0")
    assert status == 0 and [found[name][0] for name in names] == ["slower"] * 3, found
    assert "_threads" in found["internals"][1] and "pip install deflate" in found["codecs"][1]
    assert "switched off" in found["h5py"][1] or "SHORTCUTS" in found["h5py"][1]


@pytest.mark.slow
def test_a_crash_or_a_wrong_batch_is_reported_and_the_rest_goes_on(tmp_path):
    startup = """
import os, sys
if sys.argv == ["-c"] or "shuffle" in sys.argv or "codecs" in sys.argv:
    import fastloader
    from fastloader.cli import probes
    probes.PROBES["internals"] = lambda _: print("oh no", flush=True) or os._exit(9)
    fastloader.DataLoader.__iter__ = lambda loader: iter([0])
"""
    status, found = check(tmp_path, "internals", "shuffle", "codecs", startup=startup)
    assert status == 1 and found["internals"] == ("FAILED", "it ended with status 9: oh no")
    assert found["shuffle"][0] == "FAILED" and "differ from torch's" in found["shuffle"][1]
    assert found["codecs"][0] == "works"


def test_a_check_that_takes_too_long_is_ended(capsys):
    assert main(["check", "spawn", "--timeout", "0.05"]) == 1
    assert "FAILED  it did not finish in 0.05 s" in capsys.readouterr().out


def test_an_unknown_name_is_refused(capsys):
    assert main(["check", "gpus"]) == 1
    assert "no check 'gpus'. There are: internals" in capsys.readouterr().err
