"""What most users do to every sample, done in C++ while the batch is gathered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.formats.part import Shape, element_of, native_order

Factors = float | tuple[float, ...] | None


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _to_dtype(dtype: Any) -> np.dtype:
    try:
        if isinstance(dtype, torch.dtype):
            dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        converted = native_order(np.dtype(dtype))
        if _is_real(converted):
            return converted
    except TypeError:
        pass
    raise TypeError(
        f"dtype must be a bool, integer or float type that NumPy has, but got {dtype!r}."
    )


def _to_factors(values: Any, argument: str) -> Factors:
    if values is None:
        return None
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{argument} must be a number or a list of them, not {values!r}."
        ) from error
    if array.size == 0 or array.squeeze().ndim > 1:
        raise ValueError(
            f"{argument} must be one number, or one for each channel, but has shape {array.shape}."
        )
    return float(array.item()) if array.size == 1 else tuple(array.ravel().tolist())


class Convert:
    """A transform that keeps the native lane: `x.astype(dtype) * scale + offset`, and so on.

    Given a sample of several arrays, it converts those that have an axis, and leaves scalars
    (labels) alone. To choose, pass the dataset a tuple or dict with a Convert or None for each.

    Args:
        dtype: A NumPy or torch dtype. By default it stays, but scaled integers become float32.
        scale: A number, or one for each channel. Channels are the last axis as it is stored.
        offset: Likewise. It is added after scaling.
        fill_nan: Takes the place of NaN in the result, so it is not scaled.
        channels_first: Move the last axis to the front, as from (H, W, C) to (C, H, W).
    """

    __slots__ = ("_settings",)

    def __init__(
        self,
        *,
        dtype: Any = None,
        scale: Any = None,
        offset: Any = None,
        fill_nan: float | None = None,
        channels_first: bool = False,
    ) -> None:
        self._settings: dict[str, Any] = {
            "dtype": None if dtype is None else _to_dtype(dtype),
            "scale": _to_factors(scale, "scale"),
            "offset": _to_factors(offset, "offset"),
            "fill_nan": None if fill_nan is None else float(fill_nan),
            "channels_first": bool(channels_first),
        }

    dtype = property(lambda self: self._settings["dtype"])
    scale = property(lambda self: self._settings["scale"])
    offset = property(lambda self: self._settings["offset"])
    fill_nan = property(lambda self: self._settings["fill_nan"])
    channels_first = property(lambda self: self._settings["channels_first"])

    def __call__(self, sample: Any) -> Any:
        """Convert an array or tensor, or a tuple, list or dict of them."""
        if isinstance(sample, Mapping):
            chosen = _chosen_fields({key: _field_shape(value) for key, value in sample.items()})
            return {
                key: self._apply(value) if key in chosen else value for key, value in sample.items()
            }
        if isinstance(sample, tuple | list):
            chosen = _chosen_fields(dict(enumerate(map(_field_shape, sample))))
            fields = [
                self._apply(value) if i in chosen else value for i, value in enumerate(sample)
            ]
            return tuple(fields) if isinstance(sample, tuple) else fields
        return self._apply(sample)

    def _apply(self, values: Any) -> Any:
        if isinstance(values, torch.Tensor):
            return torch.as_tensor(self._apply(values.numpy(force=True)))
        values = np.asarray(values, order="C")
        converter, dtype, shape = make_converter(self, values.dtype, values.shape)
        converted = np.empty(shape, dtype)
        converter.convert(values, converted)
        return converted if shape else converted[()]

    def __repr__(self) -> str:
        settings = {**self._settings, "dtype": None if self.dtype is None else self.dtype.name}
        shown = (f"{k}={v!r}" for k, v in settings.items() if v is not None and v is not False)
        return f"Convert({', '.join(shown)})"

    def _reuse_state(self) -> tuple[object, list[object]]:
        return Convert.__repr__(self), list(getattr(self, "__dict__", {}).values())


def _field_shape(value: Any) -> Shape | None:
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor | int | float)
    is_text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "biufc"
    return tuple(np.shape(value)) if is_array and not is_text else None


def _chosen_fields(shapes: Mapping[Any, Shape | None]) -> set[Hashable]:
    with_axes = {key for key, shape in shapes.items() if shape}
    return with_axes or {key for key, shape in shapes.items() if shape is not None}


def split_transform(
    transform: Any, shapes: Mapping[Any, Shape | None]
) -> tuple[dict[Any, Convert | None], Callable[[Any], Any] | None]:
    """The Convert for each field, and what is left for Python. A shape of None is no number."""
    converts: dict[Any, Convert | None] = dict.fromkeys(shapes)
    if type(transform) is Convert:
        return converts | dict.fromkeys(_chosen_fields(shapes), transform), None
    if transform is None or callable(transform):
        return converts, transform
    if isinstance(transform, Mapping):
        if unknown := [key for key in transform if key not in shapes]:
            raise ValueError(f"transform names {unknown}, but the fields are {list(shapes)}.")
        converts.update(transform)
    elif isinstance(transform, tuple | list):
        if len(transform) != len(shapes):
            raise ValueError(f"transform has {len(transform)} entries for {len(shapes)} fields.")
        converts.update(zip(shapes, transform, strict=True))
    else:
        raise TypeError(f"transform must be callable, but got {transform!r}.")
    if any(entry is not None and type(entry) is not Convert for entry in converts.values()):
        raise TypeError("A tuple or dict given as transform may hold only Convert and None.")
    return converts, None


def make_conversion(
    convert: Convert | None, dtype: np.dtype, shape: Shape
) -> tuple[_core.Conversion, np.dtype, Shape]:
    """What to do to samples of this dtype and shape, with the dtype and shape that come of it."""
    output = native_order(dtype)
    if convert is None:
        return _core.Conversion(element_of(output), [], [], None, False), output, shape
    factors = []
    for name, values in (("scale", convert.scale), ("offset", convert.offset)):
        if isinstance(values, tuple) and shape[-1:] != (len(values),):
            raise ValueError(
                f"Convert has {len(values)} values in {name}, one for each channel on the last "
                f"axis, but a sample has shape {shape}."
            )
        factors.append(() if values is None else values if isinstance(values, tuple) else (values,))
    scale, offset = factors
    computes = scale or offset or convert.dtype is not None or convert.fill_nan is not None
    if computes and not _is_real(dtype):
        raise TypeError(f"Convert works on bools, integers and floats, but the data is {dtype}.")
    if convert.dtype is not None:
        output = convert.dtype
    elif (scale or offset) and dtype.kind != "f":
        output = np.dtype(np.float32)
    moves = convert.channels_first and len(shape) > 1
    conversion = _core.Conversion(element_of(output), scale, offset, convert.fill_nan, moves)
    return conversion, output, (shape[-1], *shape[:-1]) if moves else shape


def make_converter(
    convert: Convert | None, dtype: np.dtype, shape: Shape
) -> tuple[_core.Converter, np.dtype, Shape]:
    if dtype.hasobject:
        raise TypeError("Convert works on bools, integers and floats, but got Python objects.")
    conversion, output, output_shape = make_conversion(convert, dtype, shape)
    return _core.Converter(element_of(dtype), conversion, shape), output, output_shape
