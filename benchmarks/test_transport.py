"""Ready-made samples, so that all the time goes to collating and moving batches."""

from concurrent.futures import ThreadPoolExecutor

import loader_inputs as inputs
import numpy as np
import peers
import pytest
import torch
from harness import WORKERS, drain, measure
from torch.utils.data import default_collate

import fastloader

IMAGES = "Ready-made float32 (3,224,224) images, batch 64"
DICTS = "Ready-made dicts of six 16-float tensors, batch 64"
BATCH_BYTES = 64 * 3 * 224 * 224 * 4


def stack_with_numpy(samples):
    return torch.from_numpy(np.stack([sample.numpy() for sample in samples]))


@pytest.mark.parametrize("contender", peers.CONTENDERS)
def test_images(benchmark, contender):
    dataset = inputs.images(3200 if contender.startswith("torch") else 12_800)  # A second or so.
    # On threads NumPy's stack is the faster: it gets huge pages, and starts no threads of its own.
    uses_threads = "threads" in contender or contender == "SPDL"
    collate = stack_with_numpy if uses_threads else default_collate
    with peers.loader_of(contender, dataset, 64, collate) as loader:
        peers.check_batches(loader, dataset, 64, count=8)
        measure(benchmark, IMAGES, contender, lambda: drain(loader), samples=len(dataset))
        if contender == "fastloader":
            in_flight = WORKERS * loader.prefetch_factor + 1
            share = loader.stats().ring_bytes / (in_flight * BATCH_BYTES)
            benchmark.extra_info["notes"] = f"the ring is {share:.2f}x the bytes in flight"


def test_images_limit(benchmark):
    dataset = inputs.images()
    sources = [sample.numpy() for sample in dataset.samples]
    targets = np.ones((WORKERS, 64, 3, 224, 224), np.float32)

    def copy(thread):
        for index in range(thread, len(dataset), WORKERS):
            targets[thread, index // WORKERS % 64] = sources[index % len(sources)]

    with ThreadPoolExecutor(WORKERS) as threads:
        run = lambda: list(threads.map(copy, range(WORKERS)))  # noqa: E731
        measure(benchmark, IMAGES, "limit: memcpy on 2 threads", run, samples=len(dataset))


@pytest.mark.parametrize("contender", peers.CONTENDERS)
def test_dicts(benchmark, contender):
    is_slow = "persistent" in contender or "Stateful" in contender
    dataset = inputs.small_dicts(
        12_800
        if is_slow
        else 640_000
        if "fastloader" in contender or "0 w" in contender
        else 128_000
    )
    with peers.loader_of(contender, dataset, 64) as loader:
        peers.check_batches(loader, dataset, 64)
        measure(benchmark, DICTS, contender, lambda: drain(loader), samples=len(dataset))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.cuda
@pytest.mark.parametrize("with_step", [False, True])
@pytest.mark.parametrize(
    "contender",
    ["fastloader, pin_memory", "fastloader, device", "torch, pin_memory", "limit: a pinned batch"],
)
def test_images_to_the_gpu(benchmark, contender, with_step):
    dataset = inputs.images()
    if contender.startswith("limit"):
        loader = [default_collate(dataset.samples[:64]).pin_memory()] * (len(dataset) // 64)
    else:
        kind = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
        options = {"device": "cuda"} if "device" in contender else {"pin_memory": True}
        workers = min(16, fastloader.resources.cpus_per_rank())
        loader = kind(dataset, 64, num_workers=workers, persistent_workers=True, **options)
        peers.check_batches((batch.cpu() for batch in loader), dataset, 64)
    model = torch.nn.Conv2d(3, 64, 7, stride=2).cuda()

    def epoch():
        for batch in loader:
            batch = batch.cuda(non_blocking=True)
            if with_step:
                model(batch).mean().backward()
        torch.cuda.synchronize()

    workload = f"Images to the GPU{', with a small training step' * with_step}, batch 64"
    measure(benchmark, workload, contender, epoch, samples=len(dataset))
    step_s = benchmark.stats["median"] / len(loader)
    benchmark.extra_info["notes"] = f"{BATCH_BYTES / step_s / 1e9:.1f} GB/s, {step_s * 1e3:.2f} ms"
