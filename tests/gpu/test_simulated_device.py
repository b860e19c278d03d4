"""`device=`, against the simulated GPU."""

import collections
import concurrent.futures
import dataclasses
import time

import pytest
import torch
from gpu_kit import LARGE, LENGTH, STEP_S, lanes, make_loader, prefetch_fully, sample
from loader_kit import Calls
from simulated_cuda import OnDevice, Stream

import fastloader
from fastloader.transport import cuda


def wrong_steps(gpu, batches, stream_of=lambda index: None, leaf=lambda batch: batch[0]):
    """Queues a slow step for each batch and drops it. Counts the steps that saw other data."""
    seen, batches = [[] for _ in range(LENGTH)], iter(batches)
    for index in range(LENGTH):
        stream = stream_of(index) or gpu.current_stream()
        with gpu.use_stream(stream):
            images = leaf(next(batches))
        assert type(images) is OnDevice
        gpu.read_later(images, seen[index], stream, 3 * STEP_S)
        del images
        gpu.sleep(STEP_S)
    gpu.synchronize()
    return sum(not (values == index).all() for index, (values,) in enumerate(seen))


@pytest.mark.parametrize(
    ("lane", "num_workers"), [("process", 0), ("process", 2), ("thread", 2), ("native", 2)]
)
def test_batches_are_safe_to_use_on_the_current_stream(gpu, lane, num_workers, tmp_path):
    with make_loader(lane, tmp_path, device="cuda", num_workers=num_workers) as loader:
        assert wrong_steps(gpu, loader) == 0
    assert gpu.pageable_copies == 0


def test_without_the_join_steps_see_other_data(gpu, monkeypatch):
    monkeypatch.setattr(cuda.SideStream, "join", lambda *_: None)
    monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
    with make_loader(device="cuda") as loader:
        assert wrong_steps(gpu, loader) > 0


class Boxed:
    def __init__(self, images):
        self.images = images

    def to(self, device, non_blocking=False):
        return Boxed(self.images.to(device, non_blocking=non_blocking))


@pytest.mark.parametrize("is_boxed", [False, True])
def test_the_current_stream_may_change_from_batch_to_batch(gpu, is_boxed):
    streams = [Stream(gpu, 0) for _ in range(5)]
    streams[0].add(seconds=1)
    collate = (lambda samples: [Boxed(samples[0][0])]) if is_boxed else None
    leaf = (lambda batch: batch[0].images) if is_boxed else (lambda batch: batch[0])
    with make_loader(device="cuda", collate_fn=collate, num_workers=0) as loader:
        assert wrong_steps(gpu, loader, lambda index: streams[min(index, 1 + index % 4)], leaf) == 0


def test_all_passes_and_loaders_share_one_stream_and_its_memory(gpu):
    reserved = []
    for _ in range(2):
        with make_loader(device="cuda") as loader:
            for _ in range(5):
                for _ in loader:
                    gpu.synchronize()
                reserved.append(gpu.reserved_bytes)
    assert len(gpu.streams) == 2  # With the default one.
    assert reserved[-1] <= reserved[0] + 2 * LARGE * 8


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("in_place", [False, True])
def test_no_context_is_made_on_another_device(gpu, monkeypatch, num_workers, in_place):
    monkeypatch.setenv("FASTLOADER_PIN_RING", str(int(in_place)))
    with make_loader(device="cuda:3", num_workers=num_workers) as loader:
        assert {images.device.index for images, _ in loader} == {3}
    assert gpu.contexts == {3} and gpu.thread.device == 0


def test_the_next_batch_is_copied_ahead_on_a_side_stream(gpu):
    with make_loader(device="cuda") as loader:
        prefetch_fully(iterator := iter(loader))
        before = gpu.reserved_bytes
        images, _ = next(iterator)
        assert gpu.reserved_bytes - before == 2 * (LARGE * 8 + 8)
        assert images.stream is not gpu.current_stream()


@lanes
def test_a_batch_that_is_copied_ahead_in_inference_mode_can_be_trained_on(gpu, lane, tmp_path):
    with make_loader(lane, tmp_path, device="cuda") as loader:
        prefetch_fully(iterator := iter(loader))
        with torch.inference_mode():
            next(iterator)
        assert not any(leaf.is_inference() for leaf in next(iterator))


def test_a_prefetch_thread_may_take_the_batches(gpu):
    with make_loader(device="cuda") as loader, concurrent.futures.ThreadPoolExecutor(1) as thread:
        iterator = thread.submit(iter, loader).result()
        assert (
            wrong_steps(gpu, (thread.submit(next, iterator).result() for _ in range(LENGTH))) == 0
        )


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("device", [None, "cuda"])
def test_tensors_that_are_on_a_device_already_arrive_as_they_are(gpu, num_workers, device):
    tensors = [sample(index)[0].to("cuda") for index in range(8)]
    options = {"num_workers": num_workers, "worker_mode": "thread", "device": device}
    with fastloader.DataLoader(Calls(lambda index: [tensors[index]]), None, **options) as loader:
        next(iter(loader))
        assert [id(leaf) for (leaf,) in loader] == [*map(id, tensors)]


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


def test_waiting_for_the_gpu_is_not_waiting_for_data(gpu, monkeypatch):
    join = cuda.SideStream.join
    monkeypatch.setattr(cuda.SideStream, "join", lambda *a: time.sleep(0.1) or join(*a))
    with fastloader.DataLoader(range(10), device="cuda") as loader:
        list(loader)
        stats = loader.stats()
    assert stats.bottleneck == "gpu" and stats.seconds["gpu"] >= 1 and not stats.remedies
