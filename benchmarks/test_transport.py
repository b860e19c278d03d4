"""Ready-made samples, so that all the time goes to collating and moving batches."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import loader_inputs as inputs
import numpy as np
import peers
import pytest
import torch
from harness import AS_RUN, WORKERS, drain
from torch.utils.data import default_collate

import fastloader
from fastloader.system import resources

IMAGES = "Ready-made float32 (3,224,224) images, batch 64"
DICTS = "Ready-made dicts of six 16-float tensors, batch 64"
BATCH_BYTES = 64 * 3 * 224 * 224 * 4


def images(clock, contender):
    is_slow = "persistent" in contender or "Stateful" in contender or contender == AS_RUN
    dataset = inputs.images(1920 if is_slow else 12_800)  # A second or less.
    with peers.loader_of(contender, dataset, 64) as loader:
        peers.check_batches(loader, dataset, 64, count=8)
        clock.measure(lambda: drain(loader), samples=len(dataset))
        if contender == "fastloader":
            in_flight = WORKERS * loader.prefetch_factor + 1
            share = loader.stats().ring_bytes / (in_flight * BATCH_BYTES)
            clock.note(f"the ring is {share:.2f}x the bytes in flight")


def images_limit(clock, _):
    dataset = inputs.images()
    sources = [sample.numpy() for sample in dataset.samples]
    targets = np.ones((WORKERS, 64, 3, 224, 224), np.float32)

    def copy(thread):
        for index in range(thread, len(dataset), WORKERS):
            targets[thread, index // WORKERS % 64] = sources[index % len(sources)]

    with ThreadPoolExecutor(WORKERS) as threads:
        clock.measure(lambda: list(threads.map(copy, range(WORKERS))), samples=len(dataset))


def test_images(compare):
    compare(
        IMAGES, (images, ["fastloader", *peers.PEERS]), (images_limit, "limit: memcpy on 2 threads")
    )


def dicts(clock, contender):
    is_slow = "persistent" in contender or "Stateful" in contender or contender == AS_RUN
    is_quick = contender in ("fastloader", "torch, 0 workers")
    dataset = inputs.small_dicts(12_800 if is_slow else 320_000 if is_quick else 64_000)
    # On leaves this small, torch's stack is the faster on threads too.
    collate = default_collate if contender in peers.ON_THREADS else None
    with peers.loader_of(contender, dataset, 64, collate) as loader:
        peers.check_batches(loader, dataset, 64, count=200)
        clock.measure(lambda: drain(loader), samples=len(dataset))


def test_dicts(compare):
    compare(DICTS, (dicts, ["fastloader", *peers.PEERS]))


def to_the_gpu(with_step, clock, contender):
    dataset = inputs.images()
    if contender.startswith("limit"):
        loader = [default_collate(dataset.samples[:64]).pin_memory()] * (len(dataset) // 64)
    else:
        kind = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
        options = {"device": "cuda"} if "device" in contender else {"pin_memory": True}
        options["persistent_workers"] = "persistent" in contender
        loader = kind(dataset, 64, num_workers=min(16, resources.cpus_per_rank()), **options)
        peers.check_batches((batch.cpu() for batch in loader), dataset, 64)
    model = torch.nn.Conv2d(3, 64, 7, stride=2).cuda()

    def epoch():
        for batch in loader:
            batch = batch.cuda(non_blocking=True)
            if with_step:
                model(batch).mean().backward()
        torch.cuda.synchronize()

    clock.measure(epoch, samples=len(dataset))
    step_s = statistics.median(clock.row["seconds"]) / len(loader)
    clock.note(f"{BATCH_BYTES / step_s / 1e9:.1f} GB/s, {step_s * 1e3:.2f} ms")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.cuda
@pytest.mark.parametrize("with_step", [False, True])
def test_images_to_the_gpu(compare, with_step):
    names = ["fastloader, pin_memory", "fastloader, device", AS_RUN, "torch, persistent workers"]
    workload = f"Images to the GPU{', with a small training step' * with_step}, batch 64"
    compare(workload, (partial(to_the_gpu, with_step), [*names, "limit: a pinned batch"]))
