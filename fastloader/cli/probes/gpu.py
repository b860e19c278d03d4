"""Probes the results and the speed of the pinned ring and of `device=`."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from fastloader.cli.probes.comparing import Absent, Slower, require_same
from fastloader.compat.torch_internals import stall_stream
from fastloader.loader import DataLoader

_SAMPLES, _BATCH_SIZE, _SHAPE = 512, 16, (3, 112, 112)
_STALL_CYCLES = 2_000_000  # About a millisecond.
_ROUNDS = 3


class _Numbered(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full(_SHAPE, float(index))


def _copied_late(loader: Any) -> list[torch.Tensor]:
    """Each batch is dropped while its copy still waits, which is when a slot could be rewritten."""
    copies = []
    for batch in loader:
        stall_stream(_STALL_CYCLES)
        copies.append(batch.to("cuda", non_blocking=True))
    return [copy.cpu().as_subclass(torch.Tensor) for copy in copies]


def _epoch_s(loader: Any) -> float:
    started = time.perf_counter()
    for batch in loader:
        on_device = batch.to("cuda", non_blocking=True)
    on_device.cpu()  # Waits for all the copies.
    return time.perf_counter() - started


def pinned_ring(_: Path) -> str:
    if not torch.cuda.is_available():
        cause = "torch finds no CUDA device" if torch.version.cuda else "this torch has no CUDA"
        raise Absent(cause)
    options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "num_workers": 2, "pin_memory": True}
    wanted = list(torch.utils.data.DataLoader(_Numbered(), _BATCH_SIZE))
    with DataLoader[Any](_Numbered(), device="cuda", **options) as loader:
        require_same(_copied_late(loader), wanted)
    stock = torch.utils.data.DataLoader(_Numbered(), persistent_workers=True, **options)
    with DataLoader[Any](_Numbered(), **options) as loader:
        require_same(_copied_late(loader), wanted)
        _epoch_s(stock)
        rounds = [(_epoch_s(stock), _epoch_s(loader)) for _ in range(_ROUNDS)]
        pinning = loader.stats().pinning
    theirs_s, ours_s = sorted(rounds, key=lambda pair: pair[0] / pair[1])[_ROUNDS // 2]
    rate = sum(batch.nbytes for batch in wanted) / ours_s / 2**30
    outcome = (
        f"pinning is {pinning}; the batches on {torch.cuda.get_device_name()} are right, at "
        f"{rate:.1f} GiB/s, {theirs_s / ours_s:.2f}x torch's persistent workers with pin_memory"
    )
    if not pinning.startswith("ring"):
        raise Slower(outcome)
    return outcome
