import json

import pytest

import fastloader
from fastloader.cli import main

ARGUMENTS = ["demo", "--samples", "600", "--start-method", "fork"]


@pytest.mark.slow
def test_the_demo_compares_both_loaders(capsys):
    assert main(ARGUMENTS) == 0
    out, progress = capsys.readouterr()
    assert "teardown" in out and out.endswith("The batches are equal.\n") and "[9/9]" in progress
    assert main([*ARGUMENTS, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert min(result["torch"].values()) > 0 and min(result["fastloader"].values()) > 0


def test_the_demo_fails_on_a_wrong_batch(capsys, monkeypatch):
    class Spoiling(fastloader.DataLoader):
        def __iter__(self):
            return ([images.flip(1), labels] for images, labels in super().__iter__())

    monkeypatch.setattr(fastloader, "DataLoader", Spoiling)
    assert main(ARGUMENTS) == 1
    assert "different batches" in capsys.readouterr().err


def test_a_bad_count_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--workers", "0"])
    assert "--num-workers: '0' is not a whole number, 1 or more" in capsys.readouterr().err
