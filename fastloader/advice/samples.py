"""Remedies in what the dataset holds, and in how it makes a sample."""

import math
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from fastloader.advice.evidence import Evidence
from fastloader.compat.torch_internals import index_sampler
from fastloader.readers.storage.sizes import format_size, size_argument
from fastloader.shortcuts.decision import PythonStep, name_of
from fastloader.stats.remedy import Remedy
from fastloader.survey.holdings import types_in
from fastloader.survey.reachable import Found, attributes_of
from fastloader.system import resources

_LONG_LIST, _SAMPLED_ITEMS = 50_000, 16
_BARE_WORKER_BYTES = 16 << 20
_WORTH_PACKING_BYTES = 32 << 20  # In each worker.
_CACHE_HEADROOM = 1.1
_DECODED_TOO_OFTEN = 1.5
# Roughly what the native lane takes, from the scientific jobs of benchmarks/.
_COPIED_BYTES_PER_S, _DECODED_BYTES_PER_S = 3e9, 0.7e9  # On each CPU.
_NATIVE_BATCH_S, _NATIVE_SAMPLE_S = 50e-6, 2e-6  # On the loop's thread.
_ARRAY_SUFFIXES = (".h5", ".hdf5", ".h5ad", ".nc", ".zarr")


# Chunks that are decoded again and again


def decoded_per_delivered(evidence: Evidence) -> float:
    """Not the bytes read: what is stored plainly has no chunks to speak of."""
    reads = evidence.totals.reads
    return reads["bytes_decoded"] / reads["bytes_delivered"] if reads["bytes_delivered"] else 0.0


def fewer_decodes(evidence: Evidence) -> Remedy | None:
    if (amplification := decoded_per_delivered(evidence)) < _DECODED_TOO_OFTEN:
        return None
    # Most programs need none of these.
    from fastloader.readers.sampling import held_arrays, shuffle_cost
    from fastloader.readers.storage.cache import Cache

    loader, costly = evidence.loader, evidence.recorder.costly_reads
    if costly:
        stored_bytes, budget_bytes = costly.stored_bytes, costly.budget_bytes
    else:
        stored_bytes, budget_bytes = shuffle_cost.stored_and_budget(
            [reader._chunking(is_rough=True) for reader in evidence.survey.readers]
        )
    if not budget_bytes < min(stored_bytes, evidence.totals.reads["bytes_decoded"]):
        return None  # The cache is only filling.
    finding = (
        f"Reading decodes {amplification:,.1f} times the bytes that it delivers, since "
        f"{format_size(stored_bytes)} of chunks do not fit in a cache of "
        f"{format_size(budget_bytes)}."
    )
    gain = evidence.gain_by_saving_work(evidence.totals.fetch_s * (1 - 1 / amplification))
    if stored_bytes <= resources.free_memory_bytes() // resources.local_ranks() // 2:
        size = size_argument(math.ceil(stored_bytes * _CACHE_HEADROOM))
        if not costly and any(type(found.value) is Cache for found in evidence.survey.held(Cache)):
            return Remedy(
                finding, f"cache=fastloader.Cache({size!r})", "opening", gain, is_rough=True
            )
        return Remedy(finding, f"FASTLOADER_CACHE={size}", "environment", gain, is_rough=True)
    if not shuffle_cost.shuffled_batch_size(index_sampler(loader)):
        return None
    if not all(held_arrays.chunkings_of(leaf, is_rough=True) for leaf in evidence.survey.leaves):
        return None
    line = "shuffle=False, sampler=fastloader.ChunkShuffleSampler(dataset)"
    condition = "If a shuffle of some chunks at a time is random enough"
    return Remedy(finding, line, "argument", gain, True, condition)


# A class that only slices arrays


def _source_of(labelled: Any) -> str | None:
    """xarray remembers only the first of the files that it joined, which takes dask."""
    source: str | None = labelled.encoding.get("source")
    if not (source and source.endswith(".nc") and "dask" in sys.modules):
        return source
    folder, name = os.path.split(source)
    siblings = os.path.join(folder, re.sub(r"\d+", "*", name))
    arrays = getattr(labelled, "data_vars", {"": labelled}).values()
    return siblings if any(array.chunks for array in arrays) else source


def _array_files(evidence: Evidence) -> Iterator[Any]:
    """The arguments by which `fastloader inspect` can find the arrays that the dataset reads."""
    for found in evidence.survey.held(np.memmap):
        array = found.value
        is_npy = str(array.filename).endswith(".npy")
        yield [array.filename, *([] if is_npy else ["--dtype", array.dtype.name])]
    if not evidence.uses("h5py", "zarr"):
        return
    for found in evidence.survey.held(*types_in("h5py", "Dataset", "Group")):
        yield [found.value and found.value.file.filename]
    for found in evidence.survey.held(*types_in("zarr.storage", "LocalStore", "DirectoryStore")):
        yield [getattr(found.value, "root", None) or found.value.path]
    for found in evidence.survey.held(*types_in("xarray", "Dataset", "DataArray")):
        yield [_source_of(found.value)]
    for _, value in attributes_of(evidence.loader.dataset):
        if isinstance(value, str | PurePath) and str(value).endswith(_ARRAY_SUFFIXES):
            yield [value]
    yield ["FILE"]


def _native_loop_s(evidence: Evidence) -> float:
    """C++ has to decode and copy as much as the class does."""
    totals = evidence.totals
    copying_s = totals.reads["bytes_delivered"] / _COPIED_BYTES_PER_S
    working_s = max(copying_s, totals.collate_s + totals.pack_s)
    working_s += totals.reads["bytes_decoded"] / _DECODED_BYTES_PER_S
    handing_s = _NATIVE_BATCH_S + _NATIVE_SAMPLE_S * (evidence.loader.batch_size or 1)
    return max(working_s / (evidence.workers or evidence.cpus), handing_s * totals.batches)


def declaration(evidence: Evidence) -> Remedy | None:
    recorder = evidence.recorder
    if evidence.is_stream or "torchvision" in recorder.shortcuts or recorder.lane == "native":
        return None
    if (arguments := next((each for each in _array_files(evidence) if each[0]), None)) is None:
        return None
    finding = "The dataset reads arrays in Python, which an ArrayDataset does in C++."
    condition = "If it only slices, scales and casts them"
    line = shlex.join(["fastloader", "inspect", *map(os.fspath, arguments)])
    gain = evidence.gain_by_saving(evidence.totals.loop_s - _native_loop_s(evidence))
    return Remedy(finding, line, "shell", gain, False, condition, is_rough=True)


# An image transform that runs in Python


def costliest_step(evidence: Evidence) -> tuple[PythonStep, float] | None:
    """With its seconds."""
    spans = evidence.totals.spans
    return next(((step, took_ns / 1e9) for step, took_ns in spans.most_common(1)), None)


def describe_step(evidence: Evidence, step: PythonStep, took_s: float) -> str:
    share = min(1.0, took_s / evidence.totals.work_s)
    return f"{step.name} runs in Python, not in C++, and takes {share:.0%} of the loading."


def _places_of(evidence: Evidence, name: str) -> list[str]:
    return [
        f"{found.path}[{number}]"
        for found in evidence.survey.held(list)
        if found.key == "transforms"
        for number, transform in enumerate(found.value)
        if name_of(transform) == name
    ]


def without_python_step(evidence: Evidence) -> Remedy | None:
    if (costliest := costliest_step(evidence)) is None:
        return None
    step, took_s = costliest
    spans, places = evidence.totals.spans, _places_of(evidence, step.name)
    if spans[PythonStep(step.name, False)] or len(places) != 1:
        return None
    condition = "If you can do without it, or apply it to whole batches on the GPU"
    finding, gain = describe_step(evidence, step, took_s), evidence.gain_by_saving_work(took_s)
    return Remedy(finding, f"del {places[0]}", "statement", gain, False, condition)


# A long list, of which each worker ends up with a copy


def _deep_bytes(value: Any, depth: int = 4) -> int:
    kind = type(value)
    members = value.values() if kind is dict else value if kind in (list, tuple) else ()
    return sys.getsizeof(value) + (depth and sum(_deep_bytes(it, depth - 1) for it in members))


def _list_bytes(found: Found) -> int:
    sampled = found.value[:: len(found.value) // _SAMPLED_ITEMS]
    if not {*map(type, sampled)} <= {str, bytes, int, float, tuple, list, dict}:
        return 0
    return sum(map(_deep_bytes, sampled)) * len(found.value) // len(sampled)


def packed_list(evidence: Evidence) -> Remedy | None:
    grown_bytes = evidence.recorder.worker_bytes - _BARE_WORKER_BYTES
    if grown_bytes < _WORTH_PACKING_BYTES:
        return None
    lists = [it for it in evidence.survey.held(list) if type(it.value) is list and it.holder]
    largest = max(
        (it for it in lists if len(it.value) >= _LONG_LIST), key=_list_bytes, default=None
    )
    if not largest or (size_bytes := min(grown_bytes, _list_bytes(largest))) < _WORTH_PACKING_BYTES:
        return None
    finding = (
        f"Each worker has come to hold {format_size(evidence.recorder.worker_bytes)} of its own, "
        f"of which about {format_size(size_bytes)} is a copy of {largest.path}."
    )
    line = f"{largest.path} = fastloader.PackedList({largest.path})"
    return Remedy(finding, line, "statement", None, condition="If nothing changes that list")
