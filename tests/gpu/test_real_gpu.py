"""What the simulated GPU assumes, on a real one: `pytest -m cuda`."""

import pytest
import torch
from loader_kit import Calls

import fastloader
from fastloader.cli.probes import try_out
from fastloader.compat.torch_internals import stall_stream

pytestmark = pytest.mark.cuda
LENGTH, LARGE = 100, 250_000
lanes = pytest.mark.parametrize(
    "options", [{}, {"multiprocessing_context": "spawn"}, {"worker_mode": "thread"}]
)


def sample(index):
    return torch.full((LARGE,), index), index


def make_loader(**options):
    return fastloader.DataLoader(Calls(sample, LENGTH), num_workers=2, **options)


@lanes
def test_the_ring_is_pinned_in_place(options):
    with make_loader(pin_memory=True, **options) as loader:
        for index, (images, labels) in enumerate(loader):
            assert images.is_pinned() and labels.is_pinned() and (images == index).all()
        assert loader.stats().pinning == "ring"


@lanes
def test_no_slot_is_rewritten_under_a_late_copy(options):
    streams = [torch.cuda.Stream() for _ in range(3)]
    targets = torch.empty(LENGTH, 1, LARGE, dtype=torch.int64, device="cuda")
    with make_loader(pin_memory=True, **options) as loader:
        for index, (images, _) in enumerate(loader):
            with torch.cuda.stream(streams[index % 3]):
                stall_stream(20_000_000)
                targets[index].copy_(images, non_blocking=True)
    torch.cuda.synchronize()
    assert (targets == torch.arange(LENGTH, device="cuda").view(-1, 1, 1)).all()


@lanes
def test_batches_on_the_device_are_safe_under_slow_steps(options):
    sums = []
    with make_loader(device="cuda", **options) as loader:
        for images, labels in loader:
            stall_stream(5_000_000)
            sums.append(images.sum() + labels[0])
    assert torch.stack(sums).tolist() == [index * (LARGE + 1) for index in range(LENGTH)]


def test_workers_can_be_forked_again_from_a_pinned_ring():
    with make_loader(pin_memory=True) as loader:
        for epoch in range(3):
            loader.dataset.epoch = epoch
            assert [int(images.cuda()[0, -1]) for images, _ in loader] == list(range(LENGTH))
        assert loader.stats().worker_starts == 3


def test_arrays_are_not_rewritten_under_a_late_copy():
    targets = torch.empty(LENGTH, 1, LARGE, dtype=torch.int64, device="cuda")
    with make_loader(pin_memory=True, collate_fn=fastloader.numpy_collate) as loader:
        for index, (images, _) in enumerate(loader):
            stall_stream(5_000_000)
            targets[index].copy_(torch.as_tensor(images), non_blocking=True)
    assert (targets == torch.arange(LENGTH, device="cuda").view(-1, 1, 1)).all()


def test_a_busy_gpu_blocks_neither_next_nor_close():
    with make_loader(pin_memory=True) as loader:
        list(loader)
        stall_stream(40_000_000_000)
        for _ in loader:
            pass
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_later_passes_reserve_no_more_device_memory():
    reserved = []
    with make_loader(device="cuda") as loader:
        for _ in range(10):
            for _ in loader:
                torch.cuda.synchronize()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


def test_worker_threads_may_return_cuda_tensors():
    dataset = Calls(lambda index: torch.full((3,), index, device="cuda"))
    with fastloader.DataLoader(dataset, 2, num_workers=2, worker_mode="thread") as loader:
        assert torch.cat(list(loader))[:, 0].tolist() == list(range(8))


def test_a_graph_can_be_captured_while_a_pass_is_under_way():
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with make_loader(pin_memory=True) as loader:
        iterator = iter(loader)
        next(iterator)
        with torch.cuda.graph(graph):
            total += 1
        graph.replay()
        assert len(list(iterator)) == LENGTH - 1 and total.item() == 1


def test_the_check_command_finds_that_the_gpu_works(tmp_path):
    finding = try_out("gpu", tmp_path)
    assert finding.result == "works", finding
