"""`pin_memory=True`, against the simulated GPU."""

import collections
import concurrent.futures
import gc
import threading

import pytest
import torch
from gpu_kit import (
    LARGE,
    LENGTH,
    STEP_S,
    lanes,
    large_copies_by,
    make_loader,
    prefetch_fully,
    spoiled_copies,
)
from loader_kit import Calls, StockLoader, describe
from simulated_cuda import ASSERT, SUCCESS, SimulatedGpu
from torch.utils.data import default_collate

import fastloader
from fastloader.transport import pinning

Point = collections.namedtuple("Point", "x y")
SLOT_BYTES = 81_920


def lagging(gpu):
    """A step after which the GPU has the latest two still to do, and workers have raced ahead."""

    def step(iterator):
        for stream in gpu.streams:
            stream.wait_event(gpu.now + 0.025)
        prefetch_fully(iterator)
        gpu.sleep(0.01)

    return step


class Subclass(torch.Tensor):
    pass


class Pair:
    def __init__(self, images):
        self.images, self.pinned_on = images, None

    def pin_memory(self):
        self.images = torch.as_tensor(self.images).pin_memory()
        self.pinned_on = threading.current_thread()
        return self


def images_of(samples):
    return default_collate(samples)[0]


_workers_own = threading.local()


def kept_subclass(images):
    _workers_own.latest = (images + 0).as_subclass(Subclass)
    return _workers_own.latest


# What collate_fn makes of the images, how the loop gets a tensor of it, and whether that is pinned.
LEAVES = {
    "stacked": (lambda x: x, lambda x: x, True),
    "copied in": (lambda x: x + 0, lambda x: x, True),
    "a view": (lambda x: [x[0], x], lambda x: x[0], True),
    "the numpy() of a tensor": (lambda x: x, lambda x: torch.from_numpy(x.numpy()), True),
    "the DLPack of a tensor": (lambda x: x, lambda x: torch.from_dlpack(x.numpy()), True),
    "small": (lambda x: x[:, :500].clone(), lambda x: x, True),
    "an array": (lambda x: x.numpy().copy(), torch.as_tensor, False),
    "a stacked array": (lambda x: x.numpy(), torch.as_tensor, False),
    "an array beside a tensor": (lambda x: [x.numpy(), x], lambda x: torch.as_tensor(x[0]), False),
    "a subclass": (lambda x: (x + 0).as_subclass(Subclass), lambda x: x, True),
    "a subclass that the worker keeps": (kept_subclass, lambda x: x, True),
    "in a type that pins itself": (Pair, lambda x: x.images, True),
    "an array in such a type": (lambda x: Pair(x.numpy()), lambda x: x.images, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("lane", ["process", "thread"])
@pytest.mark.parametrize("kind", LEAVES)
def test_no_leaf_is_rewritten_under_a_late_copy(gpu, lane, kind):
    make, take, is_pinned = LEAVES[kind]
    with make_loader(lane, pin_memory=True, collate_fn=lambda s: make(images_of(s))) as loader:
        assert spoiled_copies(gpu, loader, take, step=lagging(gpu)) == 0
    assert gpu.pageable_copies == (0 if is_pinned else LENGTH)
    assert threading.current_thread() not in large_copies_by(gpu)
    off_the_ring = "copy (a Subclass of the batch is not on the ring)"
    assert loader.stats().pinning == (off_the_ring if "keeps" in kind else "ring")


@pytest.mark.slow
@lanes
@pytest.mark.parametrize("collate_fn", [None, fastloader.numpy_collate])
def test_no_lane_rewrites_a_slot_under_a_copy_to_any_device(gpu, lane, collate_fn, tmp_path):
    with make_loader(lane, tmp_path, pin_memory=True, collate_fn=collate_fn) as loader:
        for devices in ([0], [2], [0, 3]):
            leaf = lambda batch: torch.as_tensor(batch[0])  # noqa: E731
            assert spoiled_copies(gpu, loader, leaf, devices, lagging(gpu)) == 0
        assert (loader.stats().lane, loader.stats().pinning) == (lane, "ring")
    assert gpu.contexts == {0, 2, 3}


def remove_the_fence(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuCtxRecordEvent", lambda context, event: SUCCESS)


def test_without_the_fence_copies_are_spoiled(gpu, monkeypatch):
    assert pinning.checked_driver()
    remove_the_fence(gpu, monkeypatch)
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader, step=lagging(gpu)) > LENGTH / 2


def test_slots_are_registered_once_and_batches_are_not_copied(gpu):
    with make_loader(pin_memory=True) as loader:
        for _ in range(3):
            for images, labels in loader:
                assert gpu.is_registered(images.data_ptr()) and labels.is_pinned()
        assert gpu.registrations < 12 and not large_copies_by(gpu)
        del images
    assert gpu.registered == {} and gpu.events == {}


@pytest.mark.slow
@pytest.mark.parametrize("forks_again", [False, True])
def test_later_epochs_of_a_gpu_bound_loop_register_nothing(gpu, forks_again):
    counts = []
    with make_loader(pin_memory=True, num_workers=8) as loader:
        for epoch in range(9):
            loader.dataset.epoch = epoch * forks_again
            assert spoiled_copies(gpu, loader, step=lagging(gpu)) == 0
            counts.append(gpu.registrations)
        assert loader.stats().pinning == "ring"
        assert loader.stats().worker_starts == (9 if forks_again else 1)
    assert counts[0] == counts[-1] <= 24


def test_a_burst_leaves_its_slots_registered(gpu):
    with make_loader(pin_memory=True) as loader:
        counts = []
        for _ in range(2):
            list(loader)
            counts.append(gpu.registrations)
            for _ in range(6):
                collections.deque(loader, maxlen=0)
    assert counts[0] == counts[1]


@lanes
def test_a_gpu_that_hangs_blocks_neither_next_nor_close(gpu, lane, tmp_path):
    """As one does behind a posted receive, whose sender waits for this rank to go on."""
    with make_loader(lane, tmp_path, pin_memory=True, timeout=20) as loader:
        assert spoiled_copies(gpu, loader) == 0
        gpu.current_stream().add(seconds=1e6)
        started_s = gpu.now
        copies = [gpu.copy(images) for images, _ in loader]
        assert loader.stats().ring_bytes <= 16 * SLOT_BYTES
        assert "the GPU is 4 steps behind" in loader.stats().pinning
    assert gpu.now - started_s < 0.1 and gpu.registered
    gpu.synchronize()
    assert all((copy == index).all() for index, copy in enumerate(copies))
    with make_loader(pin_memory=True) as loader:  # It unregisters what the first one had to leave.
        collections.deque(loader, maxlen=0)
    assert gpu.registered == {} and gpu.events == {}


def test_a_self_check_that_finds_the_gpu_busy_is_tried_again(gpu):
    gpu.current_stream().add(seconds=1e6)
    with make_loader(pin_memory=True) as loader:
        assert all(images.is_pinned() for images, _ in loader) and gpu.now < 1
        assert loader.stats().pinning == "copy (the GPU was too busy for the self-check)"
        gpu.synchronize()
        assert all(gpu.is_registered(images.data_ptr()) for images, _ in loader)


def test_a_batch_that_outlives_its_loader_stays_pinned_until_its_copy_is_done(gpu):
    with make_loader(pin_memory=True) as loader:
        images = list(loader)[7][0]
    copy = gpu.copy(images)
    del images
    gc.collect()
    assert gpu.registered
    with make_loader(pin_memory=True) as loader:
        collections.deque(loader, maxlen=0)
    assert (copy == 7).all() and gpu.registered == {}


@pytest.mark.slow
def test_batches_of_changing_size_are_unregistered_as_their_slots_go(gpu):
    growing = Calls(lambda index: (torch.full((int(LARGE * 1.08**index),), index), 0), LENGTH)
    with fastloader.DataLoader(growing, num_workers=2, pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader, step=lambda _: gpu.sleep(10 * STEP_S)) == 0
        assert len(gpu.registered) < gpu.registrations / 2 or not fastloader._core.CAN_DISCARD
    assert gpu.waited_s == 0


def test_a_later_pass_without_pinning_is_not_copied_from_late(gpu):
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) == 0
        loader.pin_memory = False
        assert spoiled_copies(gpu, loader, step=lagging(gpu)) == 0
        assert gpu.pageable_copies == LENGTH and loader.stats().ring_bytes < 14 * SLOT_BYTES


def test_a_capture_survives_next_and_close_on_its_own_thread(gpu):
    loader = make_loader(pin_memory=True)
    iterator = iter(loader)
    for _ in range(10):
        next(iterator)
    with gpu.capture():
        assert all(next(iterator)[0].is_pinned() for _ in range(10))
        loader.close()
    assert "a graph is being captured" in loader.stats().pinning


@pytest.mark.slow
@pytest.mark.parametrize("was_used_by_the_main_thread", [False, True])
def test_a_capture_survives_a_prefetch_thread(gpu, was_used_by_the_main_thread):
    loader = make_loader(pin_memory=True)
    if was_used_by_the_main_thread:
        assert spoiled_copies(gpu, loader) == 0

    def prefetch():
        with loader:
            return spoiled_copies(gpu, loader, step=lagging(gpu))

    with gpu.capture(), concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(prefetch).result() == 0
    assert "off the main thread" in loader.stats().pinning and gpu.pageable_copies == 0


def test_a_device_side_assert_is_the_error_that_the_program_sees(gpu):
    with (
        pytest.raises(RuntimeError, match="the model's own"),
        make_loader(pin_memory=True) as loader,
    ):
        for index, _ in enumerate(loader):
            if index == 10:
                gpu.sticky_error = ASSERT
                raise RuntimeError("the model's own")
    with pytest.raises(RuntimeError, match="device-side assert triggered"), loader:
        list(loader)


def test_a_fence_that_fails_frees_no_slot_and_has_the_drivers_words(gpu, monkeypatch):
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) == 0
        monkeypatch.setattr(gpu, "cuCtxRecordEvent", lambda context, event: ASSERT)
        assert spoiled_copies(gpu, loader, step=lagging(gpu)) == 0
    assert (
        "cuCtxRecordEvent failed with CUDA error 710: device-side assert" in loader.stats().pinning
    )
    assert gpu.events == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("fence", "a fence passed before"),
        ("registration", "cuMemHostRegister_v2 failed with CUDA error 2: out of memory"),
        ("later registration", "cuMemHostRegister_v2 failed"),
        ("old driver", "older than CUDA 12.5"),
        ("no stall", "no cuda._sleep"),
        ("setting", "FASTLOADER_PIN_RING=0"),
    ],
)
def test_the_fallback_copies_off_the_training_thread(gpu, monkeypatch, obstacle, words):
    if obstacle == "fence":
        remove_the_fence(gpu, monkeypatch)
    elif obstacle == "old driver":
        monkeypatch.delattr(SimulatedGpu, "cuCtxRecordEvent")
    elif obstacle == "no stall":
        monkeypatch.delattr(torch.cuda, "_sleep")
    elif obstacle == "setting":
        monkeypatch.setenv("FASTLOADER_PIN_RING", "0")
    else:
        assert obstacle == "registration" or pinning.checked_driver()
        gpu.lockable_bytes = 0
    torch.set_num_threads(2)
    with make_loader(pin_memory=True) as loader:
        assert [spoiled_copies(gpu, loader) for _ in range(2)] == [0, 0]
        assert loader.stats().pinning.startswith("copy") and words in loader.stats().pinning
    assert gpu.pageable_copies == 0 and gpu.registrations <= 2
    assert threading.current_thread() not in {thread for thread, _, _ in gpu.pinned_by}
    assert {torch_threads for _, torch_threads, _ in gpu.pinned_by} == {1}


class Stuck:
    released = threading.Event()

    def pin_memory(self):
        assert self.released.wait(60)
        raise ValueError("no memory")


def test_a_copy_that_is_stuck_times_out_and_its_error_is_torchs(gpu):
    with make_loader(pin_memory=True, collate_fn=lambda _: Stuck(), timeout=0.5) as loader:
        prefetch_fully(iterator := iter(loader))
        with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 0\.5 seconds.*pinned"):
            next(iterator)
        Stuck.released.set()
        with pytest.raises(
            ValueError, match=r"^Caught ValueError in pin memory thread for device 0"
        ):
            next(iterator)


def test_without_workers_a_custom_type_pins_itself_on_the_calling_thread(gpu):
    with make_loader(
        pin_memory=True, collate_fn=lambda s: Pair(images_of(s)), num_workers=0
    ) as loader:
        assert {pair.pinned_on for pair in loader} == {threading.current_thread()}
    assert loader.stats().pinning == "copy (there are no workers)"


def test_pinning_keeps_torchs_structure(gpu):
    dataset = Calls(lambda index: {"x": (torch.ones(LARGE), "s"), "y": Point(index, 1.5)}, 2)
    with fastloader.DataLoader(dataset, 2, num_workers=1, pin_memory=True) as loader:
        assert describe(list(loader)) == describe(list(StockLoader(dataset, 2, pin_memory=True)))
