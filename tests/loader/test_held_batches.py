"""What a program does with its batches, and how it ends."""

import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from loader_kit import LOADERS, Calls, eventually, in_a_fork, ring_bytes_mapped, run_script

import fastloader


def image_and_targets(index):
    return torch.full((3, 96, 96), float(index)), torch.full((1000,), float(index))


def stack_each(samples):
    return [torch.stack(column) for column in zip(*samples, strict=True)]


def as_arrays(samples):
    return [leaf.numpy() for leaf in stack_each(samples)]


def many_leaves(samples):
    images, targets = stack_each(samples)
    return [*(images[0, :1] + place for place in range(100)), images, targets]


def hundreds_of_leaves(samples):
    images, targets = stack_each(samples)
    return [*(images[0, :, :80] + place for place in range(140)), images, targets]


@pytest.mark.parametrize("collate", [None, stack_each, as_arrays, many_leaves, hundreds_of_leaves])
def test_a_kept_leaf_holds_little_but_itself(collate):
    before = ring_bytes_mapped()
    dataset = Calls(image_and_targets, 160)
    with fastloader.DataLoader(dataset, 16, num_workers=2, collate_fn=collate) as loader:
        kept = [batch[-1] for batch in loader]
    assert [int(targets[0, 0]) for targets in kept] == list(range(0, 160, 16))
    assert 0 < ring_bytes_mapped() - before <= 2 * sum(targets.nbytes for targets in kept)


@pytest.mark.parametrize("lane", ["process", "thread", "native"])
@pytest.mark.parametrize("width", [3, 20_000])
def test_a_next_in_inference_mode_leaves_later_batches_fit_for_training(lane, width):
    rows = np.ones((8, width), np.float32)
    dataset = fastloader.ArrayDataset(rows) if lane == "native" else Calls(lambda i: (rows[i],))
    mode = "auto" if lane == "native" else lane
    with fastloader.DataLoader(dataset, num_workers=2, worker_mode=mode) as loader:
        iterator = iter(loader)
        assert eventually(lambda: iterator._pool.collect(0) or len(iterator._pool.inbox) == 4)
        with torch.inference_mode():
            next(iterator)
        weight = torch.ones(1, requires_grad=True)
        for (batch,) in iterator:
            (weight * batch).sum().backward()
    assert weight.grad == 7 * width and loader.stats().lane == lane


@pytest.mark.parametrize("lane", ["process", "thread", "native"])
def test_a_kept_array_is_private_across_a_fork_both_ways(lane):
    rows = np.ones((4, 20_000), np.float32)
    dataset = fastloader.ArrayDataset(rows) if lane == "native" else Calls(lambda i: (rows[i],), 4)
    options = {"worker_mode": "auto" if lane == "native" else lane, "num_workers": 2}
    with fastloader.DataLoader(dataset, collate_fn=fastloader.numpy_collate, **options) as loader:
        kept = [array for (array,) in loader]
    assert loader.stats().lane == lane
    in_a_fork(lambda: np.divide(kept[0], 255, out=kept[0]))
    assert (kept[0] == 1).all()

    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        os._exit(int(not (os.read(read_end, 1) and (kept[1] == 1).all())))
    kept[1] += 1
    os.write(write_end, b"x")
    assert os.waitpid(pid, 0)[1] == 0 and (kept[1] == 2).all()
    os.close(read_end), os.close(write_end)


def test_a_cropped_channels_last_view_is_still_channels_last():
    def crop(_):
        images = torch.arange(4 * 3 * 64 * 64).view(4, 3, 64, 64)
        return images.contiguous(memory_format=torch.channels_last)[:, :, 10:30, 10:30]

    theirs, ours = (next(iter(k(range(1), num_workers=1, collate_fn=crop))) for k in LOADERS)
    assert torch.equal(ours, theirs) and ours.dim_order() == theirs.dim_order() == (0, 2, 3, 1)


UNDER_A_FILE_LIMIT = """
    import multiprocessing, resource, torch, fastloader

    multiprocessing.set_start_method("fork")

    class Mostly(torch.utils.data.Dataset):
        def __len__(self):
            return 3600

        def __getitem__(self, index):
            size = 8 << 20 if index % 300 < 2 else 40_000
            return torch.full((size,), index % 99, dtype=torch.uint8)

    resource.setrlimit(resource.RLIMIT_FSIZE, (100 << 20, 100 << 20))
    with fastloader.DataLoader(Mostly(), None, num_workers=2) as loader:
        assert all(batch[-1] == index % 99 for index, batch in enumerate(loader))
        assert not loader.stats().copied_batches
        kept = list(loader)
        assert all(batch[-1] == index % 99 for index, batch in enumerate(kept))
        print(*loader.stats().copied_batches)
    try:
        next(iter(fastloader.DataLoader([torch.zeros(30 << 20)], num_workers=1)))
    except OSError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_limit_on_the_size_of_files_stops_only_what_exceeds_it(tmp_path):
    printed = run_script(tmp_path, UNDER_A_FILE_LIMIT)
    assert "near the limit on its size" in printed and "ulimit -f" in printed


EXITS_IN_MID_PASS = """
    import multiprocessing, os, sys, threading, time, torch, fastloader

    multiprocessing.set_start_method("fork")

    class Busy(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            x = torch.ones(300, 300)
            while index and case == "many operations":
                x @ x
            if index and case == "one long operation":
                torch.ones(3000, 3000) @ torch.ones(3000, 3000)
            if index and case.startswith("stuck"):
                threading.Event().wait()
            return index

    def program():
        mode = "process" if "prefetch" in case else "thread"
        loader = fastloader.DataLoader(Busy(), num_workers=2, worker_mode=mode)
        next(iterator := iter(loader))
        if "prefetch" in case:
            threading.Thread(target=list, args=(iterator,), daemon=True).start()
        time.sleep(0.05)
        return loader, iterator

    class SlowExit:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    for case in ("many operations", "one long operation", "stuck", "prefetch", "stuck, prefetch"):
        if (pid := os.fork()) == 0:
            held, slow = program(), SlowExit()
            sys.exit(0)
        print(os.waitpid(pid, 0)[1], flush=True)
"""


@pytest.mark.slow
def test_a_program_may_exit_while_threads_are_at_work(tmp_path):
    assert run_script(tmp_path, EXITS_IN_MID_PASS, fresh=True).split() == ["0"] * 5


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize("workers", [1, 2])
def test_an_interrupt_while_workers_exit_leaves_no_zombie(workers):
    def interrupt(*_):
        raise Interrupted

    def exits_slowly(_):
        import multiprocessing.util

        multiprocessing.util.Finalize(None, time.sleep, (0.3,), exitpriority=0)

    options = {"num_workers": workers, "reuse_workers": False, "worker_init_fn": exits_slowly}
    before = set(psutil.Process().children())
    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with fastloader.DataLoader(range(2), **options) as loader, pytest.raises(Interrupted):
            iterator = iter(loader)
            threading.Timer(
                0.15, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)
            ).start()
            list(iterator), time.sleep(5)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert eventually(lambda: set(psutil.Process().children()) <= before, 10)
