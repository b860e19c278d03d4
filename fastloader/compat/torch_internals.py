"""torch's private names.

Without any that `loader_obstacle` checks, every pass is left to torch's own iterator.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from fastloader.compat.checks import Unexpected, find, foreign_part, require, self_check

Rule = TypeVar("Rule")

_COLLATE, _WORKER = "torch.utils.data._utils.collate", "torch.utils.data._utils.worker"
_LOADER, _FETCH = "torch.utils.data.dataloader", "torch.utils.data._utils.fetch"
_NEWEST_TESTED = (2, 16)
_NEEDED: dict[str, Any] = {}
# About 50 ms of a GPU's clock: far longer than the few calls that a self-check makes meanwhile.
_STALL_CYCLES = 100_000_000


def _needed(module: str, name: str) -> Any:
    return _NEEDED.setdefault(name, find(module, name))


ExceptionWrapper = _needed("torch._utils", "ExceptionWrapper")
collate = _needed(_COLLATE, "collate")
collate_registry = _needed(_COLLATE, "default_collate_fn_map") or {}
stock_stack_tensors = _needed(_COLLATE, "collate_tensor_fn")
stock_stack_arrays = _needed(_COLLATE, "collate_numpy_array_fn")
pin = _needed("torch.utils.data._utils.pin_memory", "pin_memory")
_StockIterator: Any = _needed(_LOADER, "_BaseDataLoaderIter") or object
_WorkerInfo = _needed(_WORKER, "WorkerInfo")
_get_worker_info = _needed(_WORKER, "get_worker_info")
_count_function_modes = _needed("torch._C", "_len_torch_function_stack")
_count_dispatch_modes = _needed("torch._C", "_len_torch_dispatch_stack")
# A context in which a tensor's methods ignore its subclass's `__torch_function__`.
without_subclass_hooks = _needed("torch._C", "DisableTorchFunctionSubclass")

DEFAULTS = {
    name: it.default
    for name, it in inspect.signature(DataLoader.__init__).parameters.items()
    if it.default is not it.empty
}
HAS_IN_ORDER = "in_order" in DEFAULTS  # From 2.6 on.

_STOCK_REGISTRY = {
    kind: rule for kind, rule in collate_registry.items() if rule.__module__ == _COLLATE
}
_LEFT_TO_TORCH = "every pass is left to torch's iterator"


@self_check("torch", _LEFT_TO_TORCH)
def hook_obstacle() -> None:
    """Without this hook, none of our code would run at `iter()` to find the rest out."""
    require(_get_iterator=getattr(DataLoader, "_get_iterator", None))


@self_check("torch", _LEFT_TO_TORCH)
def loader_obstacle() -> None:
    require(**_NEEDED)
    with torch.device("cpu"):
        _check_iterator_base()
    _check_worker_info()
    _check_exception_wrapper()
    rules = dict.fromkeys([int], lambda *_, **__: "ours")
    if collate([0], collate_fn_map=rules) != "ours" or np.ndarray not in collate_registry:
        raise Unexpected("default_collate does not follow its registry")


def _check_iterator_base() -> None:
    loader: Any = DataLoader([None], generator=torch.Generator().manual_seed(1))  # type: ignore[arg-type]
    iterator, twin = IteratorBase(loader), torch.Generator().manual_seed(1)
    if iterator.base_seed != int(torch.empty((), dtype=torch.int64).random_(generator=twin)):
        raise Unexpected("its iterator draws another seed")
    if list(iterator.sampler_iterator) != [[0]] or reported_length(loader) is not None:
        raise Unexpected("its iterator starts otherwise")
    if iterator.batches_given != 0:
        raise Unexpected("its iterator counts otherwise")
    if PERSISTENT_ITERATOR not in vars(loader) or not hasattr(_StockIterator, "_reset"):
        raise Unexpected("it keeps persistent workers otherwise")


def _check_worker_info() -> None:
    """On a copy of the function, so that no other thread takes itself for a worker meanwhile."""
    info = _worker_info(1, 2, 3, None)
    names = {**_get_worker_info.__globals__, "_worker_info": info, "_fastloader_thread": None}
    public = torch.utils.data.get_worker_info
    is_another = public is not _get_worker_info and public.__module__.startswith("torch.")
    if is_another or FunctionType(_get_worker_info.__code__, names)() is not info:
        raise Unexpected("get_worker_info does not return _worker_info")


def _check_exception_wrapper() -> None:
    wrapper = ExceptionWrapper((ValueError, ValueError(), None), where="here")
    wrapper.exc_type = LookupError
    try:
        wrapper.reraise()
    except LookupError as error:
        # torch's frame holds the error, and that cycle would hold every caller and so the loader.
        error.__traceback__ = None
        return
    raise Unexpected("ExceptionWrapper raises nothing")


def patched_iterator(has_workers: bool) -> str | None:
    """Names a part of torch's iterator that somebody has replaced, and ours would not run."""
    own = "_MultiProcessingDataLoaderIter" if has_workers else "_SingleProcessDataLoaderIter"
    return (
        foreign_part(_LOADER, "_BaseDataLoaderIter", own)
        or foreign_part(_FETCH, "_MapDatasetFetcher", "_IterableDatasetFetcher")
        or (foreign_part(_WORKER, "_worker_loop") if has_workers else None)
    )


def watch_iterators(note: Callable[[Any], None]) -> None:
    """Has `note(loader)` called whenever an iterator that is not ours is made."""
    construct = _StockIterator.__init__

    @functools.wraps(construct)
    def note_and_construct(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self, IteratorBase) and type(loader) is not LoaderView:
            note(loader)
        construct(self, loader, *args, **kwargs)

    if _StockIterator is not object:
        _StockIterator.__init__ = note_and_construct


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


def _release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def is_tested_version() -> bool:
    """Whether the tests have compared this torch's shuffles with ours at large sizes too."""
    return _release() <= _NEWEST_TESTED and isinstance(torch.randperm, BuiltinFunctionType)


def current_device_index() -> int:
    """Of the accelerator. Before torch had a name for any such, it pinned for CUDA."""
    return int((find("torch.accelerator", "current_device_index") or torch.cuda.current_device)())


def set_device_index(index: int) -> None:
    (find("torch.accelerator", "set_device_index") or torch.cuda.set_device)(index)


def pins_for_another_device(loader: DataLoader) -> bool:
    """Later versions ignore `pin_memory_device`, and pin for the accelerator that there is."""
    is_other = loader.pin_memory and loader.pin_memory_device.partition(":")[0] not in ("", "cuda")
    return is_other and _release() < (2, 8)


def is_profiling() -> bool:
    # If the flag is gone, every batch is marked for the profiler, as in torch.
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", True)


def active_modes() -> tuple[int, int]:
    """How many function and dispatch modes, such as `with torch.device(...)`, are in force."""
    return _count_function_modes(), _count_dispatch_modes()


def float32_precisions() -> list[str]:
    """What `torch.backends.fp32_precision` and its kin are set to, from 2.9 on."""
    read = getattr(torch._C, "_get_fp32_precision_getter", None)
    kinds = [("generic", "all"), *(("mkldnn", it) for it in ("all", "matmul", "conv", "rnn"))]
    return [read(*kind) for kind in kinds] if read else []


def has_forward_hooks(candidate: object) -> bool:
    """Whether calling it may do more than its `forward`, if it is a Module."""
    if not isinstance(candidate, torch.nn.Module):
        return False
    own, shared = vars(candidate), vars(torch.nn.modules.module)
    return bool(
        own.get("_forward_hooks", True)
        or own.get("_forward_pre_hooks", True)
        or shared.get("_global_forward_hooks", True)
        or shared.get("_global_forward_pre_hooks", True)
    )


def index_sampler(loader: DataLoader) -> Any:
    """What gives the indices of each batch. A subclass may have its own idea of that."""
    public = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(loader, "_index_sampler", public)


def _worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> Any:
    return _WorkerInfo(id=worker, num_workers=num_workers, seed=seed, dataset=dataset)


def set_process_worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> None:
    _get_worker_info.__globals__["_worker_info"] = _worker_info(worker, num_workers, seed, dataset)


def clear_worker_info(in_thread: bool) -> None:
    if in_thread:
        vars(_thread_worker).clear()
    else:
        _get_worker_info.__globals__["_worker_info"] = None


_thread_worker = threading.local()


def set_thread_worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer on this thread alone.

    torch keeps one answer for the process, and callers import the function by name, so the only
    way in is to give that function a body that looks at the thread first.
    """
    _thread_worker.info = _worker_info(worker, num_workers, seed, dataset)
    _get_worker_info.__globals__["_fastloader_thread"] = _thread_worker
    _get_worker_info.__code__ = _thread_aware_worker_info.__code__


def _thread_aware_worker_info() -> Any:
    # Runs with the globals of torch's module.
    return getattr(globals()["_fastloader_thread"], "info", globals()["_worker_info"])


class LoaderView:
    """Is a loader in all but some settings, for an iterator to read."""

    def __init__(self, loader: Any, **settings: Any) -> None:
        vars(self).update(settings, _viewed=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


def alias(name: str) -> Any:
    return property(operator.attrgetter(name), lambda self, value: setattr(self, name, value))


class IteratorBase(_StockIterator):
    """torch's iterator base, with the state that it sets up offered under names of our own.

    Its constructor makes torch's random draws and gives torch's warnings. Other projects use some
    of its private names, so those lead to ours.
    """

    batches_given: int
    sampler_iterator: Any
    _num_yielded, _sampler_iter = alias("batches_given"), alias("sampler_iterator")

    def __init__(
        self, loader: DataLoader, makes_sampler_iterator: bool = True, draws: bool = True
    ) -> None:
        settings: dict[str, Any] = {} if draws else {"generator": torch.Generator()}
        if not (makes_sampler_iterator and draws):
            settings["_index_sampler"] = ()
        super().__init__(LoaderView(loader, **settings) if settings else loader)
        self._index_sampler = index_sampler(loader)
        self.base_seed = int(self._base_seed)
        self.wants_pinning = bool(self._pin_memory)
        self.profile_name, self.dataset = self._profile_name, loader.dataset

    def restart(self, loader: Any) -> None:
        """Start the next pass on this same iterator, as torch asks of persistent workers."""
        raise NotImplementedError

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        self.restart(loader)


class WithWorkers:
    """Has the names by which projects tell that an iterator has workers, and stop them."""

    _workers, _shutdown_workers = alias("worker_handles"), alias("shut_down")


PRIVATE_NAMES = {"_num_yielded", "_sampler_iter", "_reset", "_workers", "_shutdown_workers"}


def reported_length(loader: DataLoader) -> int | None:
    """What `len(loader)` was told by an iterable dataset, if anyone asked."""
    return loader._IterableDataset_len_called


# Lightning ends a loader's workers by setting this attribute to None.
PERSISTENT_ITERATOR = "_iterator"


def stall_stream(cycles: int = _STALL_CYCLES) -> None:
    """Keep the current CUDA stream busy. Raises RuntimeError if this torch cannot."""
    if (sleep := find("torch.cuda", "_sleep")) is None:
        raise RuntimeError("this version of torch has no cuda._sleep for the self-check")
    sleep(cycles)
