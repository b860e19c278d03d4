"""The pinning and `device=` protocols, against a simulated GPU."""

import collections
import dataclasses
import gc
import threading

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe
from simulated_cuda import SUCCESS, SimulatedGpu, Stream

import fastloader
from fastloader.transport import cuda, pinning

LENGTH, LARGE = 60, 10_000
lanes = pytest.mark.parametrize("lane", ["process", "thread", "native"])


@pytest.fixture
def gpu(monkeypatch, request):
    gpu = SimulatedGpu(seed=request.node.name)
    gpu.install(monkeypatch)
    yield gpu
    gpu.synchronize()
    assert gpu.faults == [] and gpu.contexts == []


def sample(index):
    return torch.full((LARGE,), index), index


def make_loader(lane="process", folder=None, **options):
    dataset, mode = Calls(sample, LENGTH), lane
    if lane == "native":
        np.save(folder / "x.npy", np.arange(LENGTH).repeat(LARGE).reshape(LENGTH, LARGE))
        np.save(folder / "y.npy", np.arange(LENGTH))
        dataset, mode = fastloader.ArrayDataset(folder / "x.npy", folder / "y.npy"), "auto"
    return fastloader.DataLoader(dataset, **{"num_workers": 2, "worker_mode": mode, **options})


def spoiled_copies(gpu, loader):
    """Queues a copy of each batch on some stream, drops the batch, and counts the wrong copies."""
    streams = [Stream(gpu) for _ in range(3)]
    copies = [gpu.copy(images, gpu.rng.choice(streams)) for images, _ in loader]
    gpu.synchronize()
    assert len(copies) == LENGTH
    return sum(not (copy == index).all() for index, copy in enumerate(copies))


@lanes
def test_no_slot_is_rewritten_under_a_late_copy(gpu, lane, tmp_path):
    with make_loader(lane, tmp_path, pin_memory=True) as loader:
        assert [spoiled_copies(gpu, loader) for _ in range(3)] == [0, 0, 0]
        assert (loader.stats().lane, loader.stats().pinning) == (lane, "ring")


def remove_the_fence(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuCtxRecordEvent", lambda context, event: SUCCESS)


def test_without_the_fence_copies_are_spoiled(gpu, monkeypatch):
    assert pinning.pinning().runtime is not None  # The self-check has passed.
    remove_the_fence(gpu, monkeypatch)
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) > LENGTH / 2


def test_slots_are_registered_once_and_batches_are_not_copied(gpu):
    with make_loader(pin_memory=True) as loader:
        for _ in range(3):
            for images, labels in loader:
                assert gpu.is_registered(images.data_ptr()) and labels.is_pinned()
        assert gpu.registrations < 20
        assert gpu.pinning_threads == {threading.current_thread()}  # Only for the small labels.
        assert all(block.numel() == 1 for block in gpu.allocator.values())
        del images
    assert gpu.registered == {} and gpu.events == {}


def test_a_slow_gpu_does_not_grow_the_ring_without_end(gpu, monkeypatch):
    monkeypatch.setattr(gpu.rng, "random", lambda: 1)  # Polling never finds any progress.
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) == 0
        assert loader.stats().ring_bytes < 14 * LARGE * 8


def test_a_batch_that_outlives_its_loader_stays_pinned_until_its_copy_is_done(gpu):
    with make_loader(pin_memory=True) as loader:
        images = list(loader)[7][0]
    copy = gpu.copy(images, gpu.current)
    del images
    gc.collect()
    assert gpu.registered
    with make_loader(pin_memory=True) as loader:
        collections.deque(loader, maxlen=0)
    assert (copy == 7).all() and gpu.registered == {}


def test_batches_of_changing_size_are_unregistered_as_their_slots_go(gpu):
    growing = Calls(lambda index: (torch.full((int(LARGE * 1.08**index),), index), 0), LENGTH)
    with fastloader.DataLoader(growing, num_workers=2, pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) == 0
        assert len(gpu.registered) < gpu.registrations / 2 or not fastloader._core.CAN_DISCARD


def test_a_later_pass_without_pinning_still_waits_for_copies(gpu):
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) == 0
        loader.pin_memory = False
        copies = {
            index: gpu.copy(images, gpu.current)
            for index, (images, _) in enumerate(loader)
            if images.is_pinned()
        }
        gpu.synchronize()
        assert copies and all((copy == index).all() for index, copy in copies.items())
        assert loader.stats().ring_bytes < 14 * LARGE * 8


def test_no_fence_is_recorded_during_a_graph_capture(gpu):
    with make_loader(pin_memory=True) as loader:
        for index, _ in enumerate(loader):
            gpu.is_capturing = 10 <= index < 20
    assert gpu.faults == []


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("fence", "a fence passed before"),
        ("registration", "cuMemHostRegister_v2 failed"),
        ("later registration", "cuMemHostRegister_v2 failed"),
        ("old driver", "older than CUDA 12.5"),
        ("setting", "FASTLOADER_PIN_RING=0"),
    ],
)
def test_the_fallback_copies_off_the_training_thread(gpu, monkeypatch, obstacle, words):
    if obstacle == "fence":
        remove_the_fence(gpu, monkeypatch)
    elif obstacle == "old driver":
        monkeypatch.delattr(SimulatedGpu, "cuCtxRecordEvent")
    elif obstacle == "setting":
        monkeypatch.setenv("FASTLOADER_PIN_RING", "0")
    else:
        assert obstacle == "registration" or pinning.pinning().runtime
        gpu.lockable_bytes = 0
    with make_loader(pin_memory=True) as loader:
        assert spoiled_copies(gpu, loader) == 0
        assert loader.stats().pinning.startswith("copy") and words in loader.stats().pinning
    assert gpu.pinning_threads and threading.current_thread() not in gpu.pinning_threads


class Pair:
    def __init__(self, samples):
        self.images, self.was_pinned = torch.stack([images for images, _ in samples]), False

    def pin_memory(self):
        self.images, self.was_pinned = self.images.pin_memory(), True
        return self


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_custom_types_pin_memory_is_called(gpu, num_workers):
    with make_loader(pin_memory=True, collate_fn=Pair, num_workers=num_workers) as loader:
        assert [pair.was_pinned and pair.images.is_pinned() for pair in loader] == [True] * LENGTH


def test_pinning_keeps_torchs_structure(gpu):
    dataset = Calls(lambda index: {"x": (torch.ones(LARGE), "s"), "y": Point(index, 1.5)}, 2)
    with fastloader.DataLoader(dataset, 2, num_workers=1, pin_memory=True) as loader:
        assert describe(list(loader)) == describe(list(StockLoader(dataset, 2, pin_memory=True)))


def wrong_steps(gpu, loader):
    """Queues a step on the current stream for each batch, and counts those that saw other data."""
    seen = []
    for images, labels in loader:
        gpu.current.add(lambda pair=(images, labels): seen.append([*map(torch.clone, pair)]))
    gpu.synchronize()
    assert len(seen) == LENGTH
    return sum(not (images == i).all() or labels != i for i, (images, labels) in enumerate(seen))


@pytest.mark.parametrize(
    ("lane", "num_workers"), [("process", 0), ("process", 2), ("thread", 2), ("native", 2)]
)
def test_batches_on_a_device_are_safe_to_use_on_the_current_stream(
    gpu, lane, num_workers, tmp_path
):
    with make_loader(lane, tmp_path, device="cuda", num_workers=num_workers) as loader:
        assert wrong_steps(gpu, loader) == 0


def test_without_the_join_steps_see_unfinished_copies(gpu, monkeypatch):
    monkeypatch.setattr(cuda.SideStream, "join", lambda self, copied: None)
    with make_loader(device="cuda") as loader:
        assert wrong_steps(gpu, loader) > 0


def test_the_next_batch_is_copied_ahead_on_a_side_stream(gpu):
    with make_loader(device="cuda") as loader:
        iterator = iter(loader)
        while iterator._schedule.awaited:  # Until the prefetched batches have all arrived.
            iterator._wait()
        before = len(gpu.streams)
        next(iterator)
        (side,) = gpu.streams[before:]
        assert side.queued == 2 * 3  # For each of two batches: a wait, the images and the labels.


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Record:
    images: torch.Tensor
    name: str


class Graph:
    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        return Graph(self.edges.to(device))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_any_structure_arrives_on_the_device(device, num_workers):
    def nested(on):
        ones = torch.ones(LARGE, device=on)
        return {"a": [ones, Point(ones, 1)], "b": Record(ones, "s"), "c": (Graph(ones), b"x", None)}

    def places(node):
        if isinstance(node, torch.Tensor):
            return node.device.type, node.shape
        members = (
            node.values() if isinstance(node, dict) else getattr(node, "__dict__", {}).values()
        )
        members = node if isinstance(node, list | tuple) else members
        return type(node), [places(member) for member in members] or node

    options = {"num_workers": num_workers, "device": device, "collate_fn": lambda _: nested("cpu")}
    with fastloader.DataLoader(range(3), **options) as loader:
        assert [places(batch) for batch in loader] == [places(nested(device))] * 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_device_is_named():
    with pytest.raises(RuntimeError, match="device='cuda:0' was given"):
        iter(make_loader(device="cuda:0"))
