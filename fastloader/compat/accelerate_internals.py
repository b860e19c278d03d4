"""accelerate rebuilds every loader that it prepares, from torch's attributes of it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from fastloader.compat.checks import Unexpected, give_way
from fastloader.compat.frames import callers

_LOADERS = "accelerate.data_loader"
_MAX_CALLERS = 8


def is_imported() -> bool:
    return _LOADERS in sys.modules


def at_import(action: Callable[[], None]) -> None:
    class Finder:
        """It only listens, and leaves the finding to those after it."""

        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name == _LOADERS:
                action()

    sys.meta_path.insert(0, Finder)


def is_calling() -> bool:
    """Tells whether accelerate is among the nearest callers of the function that asks."""
    return any(module == _LOADERS for module, _ in callers(5))


def with_keys_it_adjusts(state: dict[str, Any]) -> dict[str, Any]:
    """With several ranks, older releases take any loader with a state for torchdata's."""
    return {**state, "_sampler_iter_yielded": 0, "_num_yielded": 0, "_index_sampler_state": None}


def loader_being_rebuilt() -> Any:
    """For a DataLoader's constructor: the one in whose place accelerate is building this one."""
    is_preparing = False
    for module, frame in callers(_MAX_CALLERS) if _LOADERS in sys.modules else ():
        if module == _LOADERS and "dataloader" in frame.f_locals:
            original = frame.f_locals["dataloader"]
            return getattr(original, "__dict__", {}).get("base_dataloader", original)
        is_preparing |= module == _LOADERS and frame.f_code.co_name == "prepare_data_loader"
    if is_preparing:
        cause = Unexpected("the loader that it prepares is not in its frame")
        give_way("accelerate", cause, "a prepared loader loses fastloader's arguments")
    return None


def shards_around_caller() -> int:
    """For a sampler's `__iter__`: among how many processes accelerate is dividing its batches."""
    for module, frame in callers(_MAX_CALLERS) if _LOADERS in sys.modules else ():
        shard = frame.f_locals.get("self") if module == _LOADERS else None
        if hasattr(shard, "batch_sampler") and hasattr(shard, "process_index"):
            return int(getattr(shard, "num_processes", 1))
    return 1


def leave_unsharded(shards_itself: Callable[[Any, bool, bool], bool]) -> None:
    """Wrap accelerate's rebuild, if it is imported, so that it leaves some samplers whole.

    It gives each process every Nth batch of whatever sampler it finds.

    Args:
        shards_itself: Given the sampler, whether accelerate divides each batch, and whether
            some processes must see the same batches.
    """
    for name in (_LOADERS, "accelerate.accelerator"):
        module: Any = sys.modules.get(name)
        prepare = getattr(module, "prepare_data_loader", None)
        if prepare is None or getattr(prepare, "fastloader_asks", None) is shards_itself:
            continue
        if {"dataloader", "num_processes", "process_index"} <= {
            *inspect.signature(prepare).parameters
        }:
            module.prepare_data_loader = _asking(prepare, shards_itself)
        else:
            cause = Unexpected("prepare_data_loader has other arguments")
            give_way("accelerate", cause, "it may shard a ChunkShuffleSampler a second time")


def _asking(prepare: Any, shards_itself: Callable[[Any, bool, bool], bool]) -> Any:
    signature = inspect.signature(prepare)

    @functools.wraps(prepare)
    def prepare_once(*args: Any, **kwargs: Any) -> Any:
        options = signature.bind(*args, **kwargs).arguments
        # With batch_size=None a BatchSampler may stand in the sampler's place.
        batches: Any = getattr(options["dataloader"], "batch_sampler", None)
        if batches is None:
            batches = getattr(options["dataloader"], "sampler", None)
        sampler = getattr(batches, "sampler", batches)
        splits = bool(options.get("split_batches") or options.get("dispatch_batches"))
        if not shards_itself(sampler, splits, bool(options.get("torch_device_mesh"))):
            return prepare(*args, **kwargs)
        if batches is not sampler:  # Where total_batch_size looks for it.
            batches.num_processes = options.get("num_processes") or sampler.num_replicas
        options.pop("torch_device_mesh", None)
        return prepare(**{**options, "num_processes": 1, "process_index": 0})

    vars(prepare_once)["fastloader_asks"] = shards_itself
    return prepare_once
