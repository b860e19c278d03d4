"""Defines what most users do to every sample, which C++ does while it gathers the batch."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from fastloader import _core
from fastloader.contract.source import Form
from fastloader.readers.datasets.operations import Operation, make_chain
from fastloader.readers.formats.part import Shape, element_of, native_order, numpy_dtype

_MOST_COLOURS = 4
_FACTORS = ("scale", "offset")
Factors = float | tuple[float, ...] | None


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _to_dtype(dtype: Any) -> np.dtype:
    try:
        converted = native_order(numpy_dtype(dtype))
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


def _axis_of(values: Any) -> int:
    """Tells where NumPy would broadcast them, counted from the end."""
    shape = np.shape(values.tolist() if hasattr(values, "tolist") else values)
    return next((axis - len(shape) for axis, length in enumerate(shape) if length > 1), -1)


class Convert(Operation):
    """Computes `x.astype(dtype) * scale + offset` and so on, and keeps the native lane.

    Given a sample of several arrays, it converts those that have an axis, and leaves scalars
    (labels) alone. To choose, pass the dataset a tuple or dict with a Convert or None for each.

    Args:
        dtype: A NumPy or torch dtype. By default it stays, but scaled integers become float32.
        scale: A number, or one for each channel. Channels are the last axis as it is stored,
            or the one that NumPy would broadcast a shape such as (C, 1, 1) to.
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
            "axes": {"scale": _axis_of(scale), "offset": _axis_of(offset)},
        }

    dtype = property(lambda self: self._settings["dtype"])
    scale = property(lambda self: self._settings["scale"])
    offset = property(lambda self: self._settings["offset"])
    fill_nan = property(lambda self: self._settings["fill_nan"])
    channels_first = property(lambda self: self._settings["channels_first"])

    def __call__(self, sample: Any) -> Any:
        """Converts an array or tensor, or a tuple, list or dict of them."""
        if not isinstance(sample, Mapping | tuple | list):
            return self._apply(sample)
        fields = dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
        chosen = self._fields({key: _field_shape(value) for key, value in fields.items()})
        fields |= {key: self._apply(value) for key, value in fields.items() if key in chosen}
        if isinstance(sample, Mapping):
            return fields
        return (tuple if isinstance(sample, tuple) else list)(fields.values())

    def _apply(self, values: Any) -> Any:
        if isinstance(values, torch.Tensor):
            return torch.as_tensor(self._apply(values.numpy(force=True)))
        values = np.asarray(values, order="C")
        if values.dtype.hasobject:
            raise TypeError("Convert works on bools, integers and floats, but got Python objects.")
        chain, (dtype, shape) = make_chain(self, Form(values.dtype, values.shape))
        converted = np.empty(shape, dtype)
        chain.run(values, 0, converted)
        return converted if shape else converted[()]

    def _bind(self, form: Form) -> tuple[list[_core.Operation], Form]:
        dtype, shape = form
        (scale, scale_axis), (offset, offset_axis) = (self._factors(n, shape) for n in _FACTORS)
        computes = scale or offset or self.dtype is not None or self.fill_nan is not None
        if computes and not _is_real(dtype):
            raise TypeError(
                f"Convert works on bools, integers and floats, but the data is {dtype}."
            )
        output = native_order(dtype) if self.dtype is None else self.dtype
        if self.dtype is None and (scale or offset) and dtype.kind != "f":
            output = np.dtype(np.float32)
        steps: list[_core.Operation] = []
        if scale_axis and offset_axis and scale_axis != offset_axis:  # A step has one such axis.
            work = np.dtype("f4" if output.kind == "f" and output.itemsize <= 4 else "f8")
            scaling = _core.Conversion(element_of(work), scale, [], None, False)
            steps.append(_core.ConvertOperation(element_of(dtype), scaling, shape, scale_axis))
            dtype, scale = work, ()
        moves = self.channels_first and len(shape) > 1
        rest = _core.Conversion(element_of(output), scale, offset, self.fill_nan, moves)
        axis = offset_axis or scale_axis or -1
        steps.append(_core.ConvertOperation(element_of(dtype), rest, shape, axis))
        return steps, Form(output, (shape[-1], *shape[:-1]) if moves else shape)

    def _factors(self, name: str, shape: Shape) -> tuple[tuple[float, ...], int | None]:
        """Gives the factors, and the axis along which they differ, counted from the end."""
        values = self._settings[name]
        if not isinstance(values, tuple):
            return () if values is None else (values,), None
        # A shape of (C, 1, 1) also suits channels that are stored last, and will be first.
        for axis in (self._axis(name), -1):
            if len(shape) >= -axis and shape[axis] == len(values):
                return values, axis
        where = "the last axis" if self._axis(name) == -1 else f"axis {self._axis(name)}"
        raise ValueError(
            f"Convert has {len(values)} values in {name}, one for each channel on {where}, but a "
            f"sample has shape {shape}."
        )

    def _axis(self, name: str) -> int:
        return self._settings.get("axes", {}).get(name, -1)

    def _check_fields(self, forms: Mapping[Any, Form]) -> None:
        chosen = {key: forms[key] for key in self._fields({k: f.shape for k, f in forms.items()})}
        scales = self.scale is not None or self.offset is not None
        if len(chosen) < 2:
            return
        main = max(chosen.values(), key=lambda form: (len(form.shape), math.prod(form.shape)))
        for key, form in chosen.items():
            is_whole = form.dtype.kind in "biu"
            if scales:
                harm = "scale" if _looks_like_labels(form, main) else None
            elif self.channels_first and is_whole and 1 < len(form.shape) < len(main.shape):
                harm = "transpose"
            else:
                is_narrow = self.dtype is not None and self.dtype.itemsize < 4
                is_lossy = is_narrow and not np.can_cast(form.dtype, self.dtype)
                harm = "round" if is_whole and is_lossy and _looks_like_labels(form, main) else None
            if harm:
                raise ValueError(
                    f"{self!r} would also {harm} the field {key!r}, {form.dtype} {form.shape}, "
                    f"which looks like labels beside {main.dtype} {main.shape}. Pass a tuple or "
                    "dict with a Convert or None for each field."
                )

    def _check_missing_values(self, label: str) -> None:
        if self.dtype is not None and self.dtype.kind != "f" and self.fill_nan is None:
            raise ValueError(
                f"{self!r} would turn the missing values of {label} into 0. Open it with "
                "decode=False for the numbers as stored, or give the Convert a fill_nan."
            )

    def _fields(self, shapes: Mapping[Any, Shape | None]) -> set[Hashable]:
        with_axes = {key for key, shape in shapes.items() if shape}
        return with_axes or {key for key, shape in shapes.items() if shape is not None}

    def __repr__(self) -> str:
        settings = {**self._settings, "dtype": None if self.dtype is None else self.dtype.name}
        settings.pop("axes", None)
        for name in (name for name in _FACTORS if self._axis(name) < -1):
            settings[name] = np.reshape(settings[name], (-1, *[1] * ~self._axis(name))).tolist()
        shown = (f"{k}={v!r}" for k, v in settings.items() if v is not None and v is not False)
        return f"Convert({', '.join(shown)})"

    def _reuse_state(self) -> tuple[object, list[object]]:
        return Convert.__repr__(self), list(getattr(self, "__dict__", {}).values())


def _looks_like_labels(form: Form, main: Form) -> bool:
    if form.dtype.kind in "biu":
        has_one_channel = form.shape[-1:] == (1,) != main.shape[-1:]
        return has_one_channel or (len(form.shape), form.dtype) != (len(main.shape), main.dtype)
    # Labels may be floats beside pixels, or a mask or a row of numbers beside images.
    has_colours = len(main.shape) > 2 and main.shape[-1] <= _MOST_COLOURS
    is_flatter = has_colours and form.shape == main.shape[:-1]
    return main.dtype.kind in "biu" or is_flatter or (len(form.shape) == 1 and len(main.shape) > 2)


def _field_shape(value: Any) -> Shape | None:
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor | int | float)
    is_text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "biufc"
    return tuple(np.shape(value)) if is_array and not is_text else None
