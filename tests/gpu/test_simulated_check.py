"""The GPU's part of `fastloader check`, against the simulated GPU."""

import pytest

from fastloader.cli.probes import try_out
from fastloader.transport import cuda, pinning


@pytest.mark.slow
def test_a_sound_gpu_is_found_to_work(gpu, tmp_path):
    finding = try_out("gpu", tmp_path)
    assert finding.result == "works", finding
    assert "pinning is ring" in finding.detail and "x torch's" in finding.detail
    assert gpu.registrations > 1


@pytest.mark.slow
def test_a_ring_that_is_not_pinned_is_explained(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOADER_PIN_RING", "0")
    finding = try_out("gpu", tmp_path)
    assert finding.result == "slower" and "FASTLOADER_PIN_RING=0" in finding.detail


def test_slots_that_are_rewritten_under_a_copy_are_found(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "_self_check", lambda driver: None)
    monkeypatch.setattr(cuda.Fence, "has_passed", lambda fence: True)
    finding = try_out("gpu", tmp_path)
    assert finding.result == "FAILED" and "differ from torch's" in finding.detail
