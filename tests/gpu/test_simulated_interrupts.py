"""Ctrl-C at any moment of pinning, against the simulated GPU."""

import contextlib
import itertools
import sys

import pytest
import torch
from gpu_kit import STEP_S, lanes, make_loader, spoiled_copies
from simulated_cuda import Stream

from fastloader import _core
from fastloader.transport import cuda, pinning

SIZE = 1000
FILES = {pinning.__file__, cuda.__file__}


@lanes
@pytest.mark.parametrize("has_happened", [False, True])
def test_an_interrupt_in_a_registration_spoils_no_later_pass(gpu, lane, has_happened, tmp_path):
    assert pinning.checked_driver()

    def interrupted(*arguments):
        del gpu.cuMemHostRegister_v2
        if has_happened:
            gpu.cuMemHostRegister_v2(*arguments)
        raise KeyboardInterrupt

    def step(iterator):
        for stream in gpu.streams:
            stream.wait_event(gpu.now + 2.5 * STEP_S)
        gpu.sleep(STEP_S)

    gpu.cuMemHostRegister_v2 = interrupted
    with make_loader(lane, tmp_path, pin_memory=True) as loader:
        with pytest.raises(KeyboardInterrupt):
            next(iter(loader))
        assert spoiled_copies(gpu, loader, step=step) == 0
        assert loader.stats().pinning == "ring" or "behind" in loader.stats().pinning
    assert gpu.registered == {}


@contextlib.contextmanager
def interrupt_at(moment, fired):
    """Python looks for a signal when a function starts and when a call has returned."""
    moments = itertools.count()

    def profile(frame, event, _):
        is_own = frame.f_code.co_filename in FILES
        is_called = event == "return" and frame.f_back.f_code.co_filename in FILES
        if (is_called or (is_own and event in ("call", "c_return"))) and next(moments) == moment:
            fired.append(True)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def copies_through(pinned, ring, gpu, stream):
    """Each step carries on after an interrupt, as a loop that catches one does."""
    port, copies = _core.Dispatcher(1, ring).local_port(0), {}
    for value in range(4):
        with contextlib.suppress(KeyboardInterrupt):
            pinned.recycle()
        with contextlib.suppress(KeyboardInterrupt):
            lease = port.acquire(SIZE)
            torch.frombuffer(lease, dtype=torch.uint8).fill_(value)
            pinned.register([lease])
            batch = torch.frombuffer(pinned.fenced_buffer(lease), dtype=torch.uint8)
            stream.wait_event(gpu.now + 2.5 * STEP_S)
            copies[value] = gpu.copy(batch, stream)
        lease = batch = None
        gpu.sleep(STEP_S * value)
    ring.close()
    with contextlib.suppress(KeyboardInterrupt):
        pinned.close()
    return copies


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_interrupt_lets_a_slot_be_rewritten_or_leaves_it_registered(gpu, monkeypatch):
    monkeypatch.setattr(pinning, "_POLL_S", 3 * STEP_S)
    driver, stream = pinning.checked_driver(), Stream(gpu, 0)
    for moment in itertools.count():
        pinned = pinning.PinnedRing(ring := _core.Ring.create(), driver)
        with interrupt_at(moment, fired := []):
            copies = copies_through(pinned, ring, gpu, stream)
        gpu.synchronize()
        assert len(copies) >= 3 and all((copy == value).all() for value, copy in copies.items())
        pinned.close()
        assert (pinned.failure, gpu.registered, gpu.thread.contexts) == ("", {}, []), moment
        if not fired:
            break
    assert moment > 200


@lanes
def test_a_view_of_a_pinned_batch_outlives_its_sending(gpu, lane, tmp_path):
    kept = []
    with make_loader(lane, tmp_path, pin_memory=True) as loader:
        for images, _ in itertools.islice(loader, 20):
            kept.append(images.numpy())
            images.share_memory_()
            gpu.sleep(STEP_S)
        assert loader.stats().pinning == "ring"
    assert all((view == index).all() for index, view in enumerate(kept))
