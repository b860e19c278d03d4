"""The only module that knows torch's private names."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker

__all__ = ["ExceptionWrapper"]

Rule = TypeVar("Rule")

collate = _collate.collate
collate_registry = _collate.default_collate_fn_map
stock_stack_tensors = _collate.collate_tensor_fn
stock_stack_arrays = _collate.collate_numpy_array_fn
StockIterator = dataloader._BaseDataLoaderIter

_STOCK_REGISTRY = {
    kind: rule for kind, rule in collate_registry.items() if rule.__module__ == _collate.__name__
}


def collates_arrays_as_stock() -> bool:
    """Whether default_collate still treats numbers, arrays and plain containers as it shipped."""
    plain = (tuple, list, dict, *np.ScalarType)
    added = collate_registry.keys() - _STOCK_REGISTRY.keys()
    return all(
        _stock_behind(collate_registry.get(kind)) is rule for kind, rule in _STOCK_REGISTRY.items()
    ) and not any(issubclass(each, kind) for kind in added for each in plain)


def _stock_behind(rule: Any) -> Any:
    """A worker of ours puts in rules of its own, which say whose results they give."""
    return getattr(rule, "_fastloader_stands_for", rule)


def standing_for(stock_rule: Any) -> Callable[[Rule], Rule]:
    def mark(rule: Rule) -> Rule:
        vars(rule)["_fastloader_stands_for"] = stock_rule
        return rule

    return mark


def pin(batch: Any) -> Any:
    return _pin_memory.pin_memory(batch)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def active_modes() -> tuple[int, int]:
    """How many function and dispatch modes, such as `with torch.device(...)`, are in force."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


def without_subclass_hooks() -> Any:
    """A context in which a tensor's methods ignore its subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def index_sampler(loader: DataLoader) -> Any:
    return loader._index_sampler


def draws_each_sample_once(sampler: Any) -> bool:
    """Whether a RandomSampler was given no `num_samples`."""
    return sampler._num_samples is None


def _worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> Any:
    return _worker.WorkerInfo(id=worker, num_workers=num_workers, seed=seed, dataset=dataset)


def set_process_worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> None:
    _worker._worker_info = _worker_info(worker, num_workers, seed, dataset)


def clear_worker_info(in_thread: bool) -> None:
    if in_thread:
        vars(_thread_worker).clear()
    else:
        _worker._worker_info = None


_thread_worker = threading.local()


def set_thread_worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer on this thread alone.

    torch keeps one answer for the process, and callers import the function by name, so the only
    way in is to give that function a body that looks at the thread first.
    """
    _thread_worker.info = _worker_info(worker, num_workers, seed, dataset)
    vars(_worker)["_fastloader_thread"] = _thread_worker
    _worker.get_worker_info.__code__ = _thread_aware_worker_info.__code__


def _thread_aware_worker_info() -> Any:
    # Runs with the globals of torch's module.
    return getattr(globals()["_fastloader_thread"], "info", globals()["_worker_info"])


class IteratorBase(StockIterator):
    """torch's iterator base, with the state that it sets up offered under names of our own.

    Its constructor makes torch's random draws and gives torch's warnings.
    """

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        self.base_seed = int(self._base_seed)
        self.wants_pinning = bool(self._pin_memory)
        self.first_sampler_iterator: Any = self._sampler_iter
        self._sampler_iter = iter(())  # So that it can go: it may hold a whole permutation.
        self.profile_name = self._profile_name

    def rewind(self, loader: Any) -> None:
        """Start the next pass on this same iterator, as torch asks of persistent workers."""
        raise NotImplementedError

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        self.rewind(loader)


def reported_length(loader: DataLoader) -> int | None:
    """What `len(loader)` was told by an iterable dataset, if anyone asked."""
    return loader._IterableDataset_len_called


# Lightning ends a loader's workers by setting this attribute to None.
PERSISTENT_ITERATOR = "_iterator"


def stall_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)
