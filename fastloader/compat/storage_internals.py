"""How torch puts a storage into shared memory, for a queue or for `share_memory_()`."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from fastloader.compat.checks import Unexpected, find, require, self_check

_Storage: Any = torch.UntypedStorage
_MOVES = {"_share_fd_cpu_": True, "_share_filename_cpu_": False}
_SHARED_MEMORY_NAME = re.compile(r"/torch_\d+_\d+_\d+")  # torch 2.4 gives this as a filename.

Chooser = Callable[[Any, bool], Any]
_sent_at_last_sweep = 0


@self_check("torch", "a view of a batch is not valid once the batch is sent to another process")
def intercept_sharing(choose: Chooser) -> None:
    """`choose(storage, by_descriptor)` runs first, and returns the storage that torch shares."""
    needed = [*_MOVES, "_new_using_fd_cpu", "_get_shared_fd"]
    require(**{name: getattr(_Storage, name, None) for name in needed})
    for name, by_descriptor in _MOVES.items():
        setattr(_Storage, name, _asking(getattr(_Storage, name), choose, by_descriptor))


def _asking(move: Any, choose: Chooser, by_descriptor: bool) -> Any:
    @functools.wraps(move)
    def share(storage: Any, *args: Any, **kwargs: Any) -> Any:
        return move(choose(storage, by_descriptor), *args, **kwargs)

    return share


def new_shared(size_bytes: int) -> tuple[Any, int]:
    """Returns a storage in shared memory, and the descriptor that it holds."""
    storage = _Storage._new_using_fd_cpu(size_bytes)
    return storage, storage._get_shared_fd()


def keep_with(storage: Any, belonging: object) -> None:
    """Keeps something for as long as a storage that is about to be sent.

    torch remembers such storages by weak references, and in 2.4 those keep their attributes.
    """
    global _sent_at_last_sweep
    vars(storage)["_fastloader_memory"] = belonging
    sent = find("torch.multiprocessing.reductions", "shared_cache")
    if hasattr(sent, "free_dead_references") and len(sent) > 2 * _sent_at_last_sweep:
        with sent.lock:
            sent.free_dead_references()
        _sent_at_last_sweep = len(sent)


def is_sendable(storage: Any) -> bool:
    """Tells whether torch can send it as it lies. `is_shared()` is also true of a mapped file."""
    if not storage.is_shared():
        return False
    try:
        has_descriptor, name = storage._get_shared_fd() >= 0, storage.filename
        return bool(has_descriptor and (name is None or _SHARED_MEMORY_NAME.fullmatch(name)))
    except (RuntimeError, AttributeError):  # It is shared by name, or it is a batch that was sent.
        return True


def is_only_in(box: list[Any]) -> bool:
    """Tells whether nothing but this list holds the storage that is its one item."""
    return not _why_holders_are_unknown() and _holders(box) == _holders([_Storage(1)])


def _holders(box: list[Any]) -> tuple[int, int]:
    return sys.getrefcount(box[0]), torch._C._storage_Use_Count(box[0]._cdata)


@self_check("torch", "subclasses of Tensor leave the workers as they do under torch's loader")
def _why_holders_are_unknown() -> None:
    box = [_Storage(1)]
    alone, tensor = _holders(box), torch.empty(0, dtype=torch.uint8, device="cpu").set_(box[0])
    if _holders(box) == alone or tensor.untyped_storage() is not box[0]:
        raise Unexpected("a storage does not count its tensors")
