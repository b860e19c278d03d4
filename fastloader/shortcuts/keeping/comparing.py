"""Finds where a kept result differs from one that has just been loaded."""

import json
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch

from fastloader.compat import torch_internals

_ATOMS = (str, bytes, bytearray, int, bool, type(None), set, frozenset, np.dtype, torch.dtype)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _form_of(value: Any) -> tuple[object, dict[str, Any]]:
    """Gives what can be compared at once, and the parts to look into, by their paths."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        with torch_internals.without_subclass_hooks():
            if value.layout in _SPARSE:
                listed = value.to_sparse_coo()
                return (value.layout, value.shape), {"": [listed._indices(), listed._values()]}
            dense = value.dequantize() if value.is_quantized else value
            dense = torch.cat([it.flatten() for it in dense.unbind()]) if value.is_nested else dense
            flat = dense.to_dense().resolve_conj().resolve_neg().flatten()
            flat = flat.clone(memory_format=torch.contiguous_format)
            content = value.dtype, dense.shape, flat.view(torch.uint8).numpy().tobytes()
        return content, {f".{name}": member for name, member in vars(value).items()}
    if kind is np.ndarray and not value.dtype.hasobject and value.dtype.names is None:
        return (value.dtype, value.shape, value.tobytes()), {}
    if kind is np.ndarray:
        return (value.dtype, value.shape), {"": value.tolist()}
    if kind is float or kind is complex:
        return repr(value), {}
    if kind in _ATOMS or isinstance(value, type | FunctionType | BuiltinFunctionType | np.dtype):
        return value, {}
    if kind is list or kind is tuple:
        return len(value), {f"[{place}]": member for place, member in enumerate(value)}
    if kind is dict:
        # MONAI's record of a step has the address of the object that did it, which may be gone.
        ignored = "id" if "class" in value else NotImplemented
        return len(value), {f"[{key!r}]": it for key, it in value.items() if key != ignored}
    if kind.__module__ == "tokenizers" and kind.__name__ == "Encoding":
        return json.loads(value.__getstate__()), {}  # It lists the entries of a map in any order.
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced, {}
    return None, {"": [list(it) if isinstance(it, Iterator) else it for it in reduced[1:]]}


def first_difference(kept: Any, fresh: Any) -> str | None:
    """Gives its path, which is empty if they differ as a whole. Both must be unpacked copies."""
    pending, seen = [("", kept, fresh, False)], {}
    while pending:
        path, ours, theirs, is_inside_object = pending.pop()
        if ours is theirs or (id(ours), id(theirs)) in seen:
            continue
        seen[id(ours), id(theirs)] = ours, theirs
        if type(ours) is not type(theirs):
            return path
        (our_form, our_parts), (their_form, their_parts) = _form_of(ours), _form_of(theirs)
        if our_form != their_form or len(our_parts) != len(their_parts):
            return path
        for (step, our_part), their_part in zip(
            our_parts.items(), their_parts.values(), strict=True
        ):
            # The steps of a pickle would mean nothing to the user.
            is_inside = is_inside_object or not step
            pending.append((path if is_inside else path + step, our_part, their_part, is_inside))
        if type(ours) is dict:
            pending.append((path, list(ours), list(theirs), True))
    return None
