"""Defines transforms that C++ runs on a field of each sample, between its source and the batch."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.contract.source import Form
from fastloader.readers.datasets.encoded_images import OnImage, is_image_transform
from fastloader.readers.formats.part import Shape, element_of, native_order

PYTHON_TRANSFORM = "its transform is Python code (Convert is not)"


@storable
class Operation:
    __slots__ = ()

    def __call__(self, sample: Any) -> Any:
        raise NotImplementedError

    def _bind(self, form: Form) -> tuple[list[_core.Operation], Form]:
        """Gives the C++ steps for input of this form, and the form of their output."""
        raise NotImplementedError

    def _fields(self, shapes: Mapping[Any, Shape | None]) -> set[Hashable]:
        """Picks its fields from a whole sample. A shape of None means no numbers."""
        raise NotImplementedError

    def _check_fields(self, forms: Mapping[Any, Form]) -> None:
        """Raises ValueError if it would harm one of a whole sample's numeric fields."""

    def _check_missing_values(self, label: str) -> None:
        """Raises ValueError if it would harm the NaNs that stand for missing integers."""


def is_operation(transform: Any) -> bool:
    """Is false for a user's subclass, which is Python code."""
    return isinstance(transform, Operation) and type(transform).__module__.startswith("fastloader.")


def make_chain(operation: Operation | None, form: Form) -> tuple[_core.Chain, Form]:
    """The chain's output is in this machine's byte order."""
    steps: list[_core.Operation] = []
    output = Form(native_order(form.dtype), form.shape)
    if operation is not None:
        steps, output = operation._bind(form)
    elif output.dtype != form.dtype:
        swap = _core.Conversion(element_of(output.dtype), [], [], None, False)
        steps = [_core.ConvertOperation(element_of(form.dtype), swap, form.shape)]
    return _core.Chain(form.size_bytes, steps), output


def split_transform(
    transform: Any, shapes: Mapping[Any, Shape | None]
) -> tuple[dict[Any, Any], Callable[[Any], Any] | None]:
    """Gives each field its Operation, OnImage, `int` or None, and what is left for Python."""
    operations: dict[Any, Any] = dict.fromkeys(shapes)
    if is_operation(transform):
        return operations | dict.fromkeys(transform._fields(shapes), transform), None
    if transform is None or callable(transform):
        return operations, transform
    if isinstance(transform, Mapping):
        if unknown := [key for key in transform if key not in shapes]:
            raise ValueError(f"transform names {unknown}, but the fields are {list(shapes)}.")
        operations.update(transform)
    elif isinstance(transform, tuple | list):
        if len(transform) != len(shapes):
            raise ValueError(f"transform has {len(transform)} entries for {len(shapes)} fields.")
        operations.update(zip(shapes, transform, strict=True))
    else:
        raise TypeError(f"transform must be callable, but got {transform!r}.")
    for key, entry in operations.items():
        if is_image_transform(entry):
            operations[key] = OnImage(entry, key)
        elif not (entry is None or entry is int or is_operation(entry)):
            raise TypeError(
                "A tuple or dict given as transform may hold only Convert, torchvision's "
                f"transforms, int and None, but has {entry!r} for field {key!r}."
            )
    return operations, None
