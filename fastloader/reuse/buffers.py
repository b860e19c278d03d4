"""Snapshots of arrays, tensors and random generators."""

import mmap
import pickle
import random
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.reuse.snapshot import Doubt, Identity, Snapshot
from fastloader.transport.pack import span_bytes


def _checksums(buffer: Any) -> tuple[int, int]:
    import deflate  # Both of its checksums are vectorised; together they make 64 bits.

    return deflate.crc32(buffer), deflate.adler32(buffer)


def visit_bytes(snapshot: Snapshot, buffer: Any, label: str) -> None:
    if snapshot.affords(label, size_bytes=memoryview(buffer).nbytes):
        snapshot.probe(label, lambda: (len(buffer), _checksums(buffer)))


def visit_array(snapshot: Snapshot, array: np.ndarray, label: str) -> None:
    if array.dtype.hasobject:
        if snapshot.affords(label, references=array.size):
            snapshot.probe(label, lambda: array.shape)
            snapshot.track(label, "list", lambda: list(array.flat))
        return
    # The address tells which arrays overlap, and which part of a shared file this one shows.
    snapshot.probe(
        label,
        lambda: (array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable),
    )
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if _is_shared(owner, maybe=snapshot.scope.skips_excess):
        snapshot.note(label, Identity(owner))
    elif snapshot.affords(label, size_bytes=array.nbytes):
        snapshot.probe(label, lambda: _checksums(np.asarray(array).tobytes("A")))


def _is_shared(owner: np.ndarray, maybe: bool) -> bool:
    """Whether workers see the parent's writes. `maybe` is the answer when that is unknown."""
    if isinstance(owner.base, mmap.mmap) and isinstance(owner, np.memmap):
        return owner.mode != "c"
    if isinstance(owner.base, torch.Tensor):
        return owner.base.is_shared()
    return maybe and owner.base is not None


def visit_tensor(snapshot: Snapshot, tensor: torch.Tensor, label: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Doubt(f"{label} is not a dense tensor")
    if not tensor.is_cpu or tensor.grad_fn is not None or tensor.grad is not None:
        raise Doubt(f"{label} is on a device or has gradients")
    snapshot.probe(
        label,
        lambda: (
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype),
            (tensor.requires_grad, tensor.grad is None, tensor.is_conj(), tensor.is_neg()),
        ),
    )
    if tensor.is_shared():
        snapshot.note(label, Identity(tensor))
    elif snapshot.affords(label, size_bytes=span_bytes(tensor)):
        snapshot.probe(
            label, lambda: _checksums(_core.view_at(tensor.data_ptr(), span_bytes(tensor)))
        )


GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_RESEEDED = (
    random.random.__self__,  # type: ignore[attr-defined]
    np.random.get_state.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)


def visit_generator(snapshot: Snapshot, generator: Any, label: str) -> None:
    if any(generator is reseeded for reseeded in _RESEEDED):
        snapshot.note(label, Identity(generator))
    elif isinstance(generator, random.Random):
        snapshot.probe(label, generator.getstate, generator.setstate)
    elif isinstance(generator, torch.Generator):
        snapshot.probe(
            label,
            lambda: generator.get_state().numpy().tobytes(),
            lambda saved: generator.set_state(
                torch.frombuffer(bytearray(saved), dtype=torch.uint8)
            ),
        )
    elif isinstance(generator, np.random.RandomState):
        snapshot.probe(
            label,
            lambda: pickle.dumps(generator.get_state(legacy=False)),
            lambda saved: generator.set_state(pickle.loads(saved)),
        )
    else:
        bits = generator.bit_generator
        snapshot.probe(
            label,
            lambda: pickle.dumps(bits.state),
            lambda saved: setattr(bits, "state", pickle.loads(saved)),
        )
        snapshot.probe(label, lambda: repr(bits.seed_seq))  # spawn() counts its children there.
