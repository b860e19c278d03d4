"""How torch puts a storage into shared memory, for a queue or for `share_memory_()`."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from fastloader.compat.checks import require, self_check

_Storage: Any = torch.UntypedStorage
_MOVES = {"_share_fd_cpu_": True, "_share_filename_cpu_": False}
_SHARED_MEMORY_NAME = re.compile(r"/torch_\d+_\d+_\d+")  # torch 2.4 gives this as a filename.

Chooser = Callable[[Any, bool], Any]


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


def is_sendable(storage: Any) -> bool:
    """Tells whether torch can send it as it lies. `is_shared()` is also true of a mapped file."""
    if not storage.is_shared():
        return False
    try:
        has_descriptor, name = storage._get_shared_fd() >= 0, storage.filename
        return bool(has_descriptor and (name is None or _SHARED_MEMORY_NAME.fullmatch(name)))
    except (RuntimeError, AttributeError):  # It is shared by name, or it is a batch that was sent.
        return True
