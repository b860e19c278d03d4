"""Makes a batch of a `TensorDataset`, also in torch's wrappers, by one gather of each tensor.

The dataset is looked at anew for each batch, since a loop without workers may change it at any
time. Whatever is unusual, a bad index included, is left to torch, which gives its own result or
error.
"""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined, decline_if
from fastloader.contract.indices import in_range
from fastloader.pool.job import Allocate, Job, Steps
from fastloader.shortcuts.decision import Decision, Reporter, Where, passes_fixed_cases
from fastloader.survey.holdings import Survey
from fastloader.survey.wrappers import Share, as_rows, unwrap
from fastloader.transport.stacking import empty_tensor, is_plain

_KINDS = (TensorDataset, Subset, ConcatDataset)
_CHECKED_SAMPLES = 8


def _shares(dataset: Any, rows: np.ndarray) -> list[Share]:
    nest = unwrap(dataset)
    for each in (part.dataset for part in nest.all()):
        if type(each) not in _KINDS or "__getitems__" in vars(each):
            kind = type(each).__name__
            raise Declined(f"{kind} is not exactly a TensorDataset, Subset or ConcatDataset")
    return list(nest.split(rows))


def _form(tensors: Any) -> list[tuple[torch.dtype, torch.Size]]:
    if type(tensors) not in (tuple, list) or not tensors:
        raise Declined("it holds no plain tuple of tensors")
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not is_plain(tensor) or not tensor.ndim:
            raise Declined("a tensor is on a device, sparse, a subclass, or needs gradients")
        if tensor.ndim > 3 and not tensor.is_contiguous() and not tensor[:1].is_contiguous():
            raise Declined("torch would keep the memory format of a tensor's strided samples")
    return [(tensor.dtype, tensor.shape[1:]) for tensor in tensors]


def _gather(dataset: Any, indices: Any, allocate: Allocate) -> list[torch.Tensor]:
    if torch_internals.active_modes() != (0, 0):
        raise Declined("a torch mode, such as a default device, is in force")
    if not len(rows := as_rows(indices)):
        raise Declined("a batch is empty")
    shares = _shares(dataset, rows)
    form = _form(shares[0].dataset.tensors)
    if any(_form(share.dataset.tensors) != form for share in shares[1:]):
        raise Declined("the concatenated datasets differ in shapes or dtypes")
    batch = [allocate((len(rows), *shape), dtype) for dtype, shape in form]
    for leaf, own_rows, places in shares:
        for tensor, target in zip(leaf.tensors, batch, strict=True):
            _copy_rows(tensor, own_rows, target, places)
    return batch


def _copy_rows(
    tensor: torch.Tensor, rows: np.ndarray, target: torch.Tensor, places: np.ndarray | None
) -> None:
    length = tensor.shape[0]
    if not tensor.is_contiguous() and not tensor[:1].is_contiguous():
        tensor = tensor.index_select(0, torch.from_numpy(in_range(rows, length))).contiguous()
        rows, length = np.arange(len(rows)), len(rows)
    row_bytes, step_bytes = target.nbytes // len(target), tensor.stride(0) * tensor.itemsize
    source = tensor.data_ptr(), length, step_bytes
    if not _core.gather_rows(target.data_ptr(), len(target), row_bytes, *source, rows, places):
        raise Declined("an index is out of range")


def _is_as_torch_gives(batch: list[torch.Tensor], samples: list[Any]) -> bool:
    def content(tensor: torch.Tensor) -> object:
        return tensor.shape, tensor.dtype, bytes(_core.view_at(tensor.data_ptr(), tensor.nbytes))

    columns = [torch.stack(column) for column in zip(*samples, strict=True)]
    return all(column.is_contiguous() for column in columns) and [*map(content, columns)] == [
        content(tensor[: len(samples)]) for tensor in batch
    ]


def _agrees_on_fixed_cases() -> bool:
    numbers = torch.arange(24, device="cpu")
    plain = TensorDataset(numbers.reshape(6, 2, 2).float(), numbers.reshape(4, 6).T, numbers[::4])
    nested: Any = Subset(ConcatDataset([plain, Subset(plain, [5, -2])]), [7, 0, -2, 3, 6])
    for dataset in (plain, nested):
        samples = [dataset[index] for index in (4, 0, -1, 0)]
        is_list = type(torch_internals.collate([(0,)], collate_fn_map={int: _nothing})) is list
        if not (
            is_list and _is_as_torch_gives(_gather(dataset, [4, 0, -1, 0], empty_tensor), samples)
        ):
            return False
    return True


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _Maker:
    def __init__(self, dataset: Any, reporter: Reporter, allocate: Allocate) -> None:
        self._dataset, self._reporter, self._allocate = dataset, reporter, allocate
        self._rules = dict(torch_internals.collate_registry)
        self._has_stock_rules = torch_internals.collates_arrays_as_stock()
        self._is_checked = False
        self._look_for_patches()

    def _look_for_patches(self) -> None:
        self._watch = watch = PatchWatch()
        found = [watch.patched(kind, "__getitem__", "__getitems__") for kind in _KINDS]
        self._patch = next(filter(None, found), None)

    def __call__(self, indices: Any) -> list[torch.Tensor]:
        if self._watch.has_changed():
            self._look_for_patches()
        decline_if(self._patch)
        if not self._has_stock_rules or torch_internals.collate_registry != self._rules:
            raise Declined("default_collate_fn_map has been changed")
        try:
            batch = _gather(self._dataset, indices, self._allocate)
        except (TypeError, LookupError) as unusual:
            is_index = isinstance(unusual, LookupError)
            raise Declined("an index is out of range" if is_index else str(unusual)) from None
        if not (self._is_checked or self._check(batch, indices)):
            raise Declined
        return batch

    def _check(self, batch: list[torch.Tensor], indices: Any) -> bool:
        if not passes_fixed_cases(_agrees_on_fixed_cases, self._reporter):
            return False
        samples = [self._dataset[index] for index in indices[:_CHECKED_SAMPLES]]
        self._is_checked = _is_as_torch_gives(batch, samples)
        self._reporter.used() if self._is_checked else self._reporter.differed("on your samples")
        return self._is_checked


class _Gathering(Decision):
    def steps(self, job: Job, reporter: Reporter, allocate: Allocate) -> Steps:
        return Steps(batch=_Maker(job.dataset, reporter, allocate))


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if not any(isinstance(leaf, TensorDataset) for leaf in survey.leaves):
        return None
    if not job.batched:
        raise Declined("batch_size is None")
    if job.collate_fn is not default_collate:
        raise Declined("collate_fn is not default_collate")
    return _Gathering()
