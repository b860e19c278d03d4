"""Whole epochs of the pipelines that other projects train with."""

from functools import partial

import pytest
from harness import WORKERS
from ordinary import PROJECTS
from programs import CONTENDERS, NO_WORKERS, WholeEpochs, run_program
from report import PROJECT

pytest.importorskip("torchvision")  # Nearly all need it.


# Each contender imports its project itself, since some change the process: ultralytics sets the
# threads of OpenCV, and patches Pillow.
@pytest.mark.parametrize("name", PROJECTS, ids=lambda name: PROJECTS[name].run.__name__)
def test_whole_epochs(compare, name):
    def run(epochs):
        watcher = partial(WholeEpochs, in_a_round=epochs)
        return partial(run_program, PROJECTS[name], watcher, "epoch", WORKERS)

    # Without workers nothing happens between epochs, so one is enough.
    compare(f"{PROJECT}: {name}", (run(2), CONTENDERS), (run(1), NO_WORKERS), rounds=3)
