"""Writes the program that `fastloader inspect` prints. It must run as it is."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from fastloader.cli import folding
from fastloader.cli.inventory import Described, Shuffle
from fastloader.readers.formats import key_globs
from fastloader.readers.formats.part import Shape
from fastloader.readers.storage.sizes import size_argument

_MOST_FIELDS, _MOST_COLUMNS = 8, 32
_STEPS, _PATCH_EXTENT, _CONTEXT = 4, 96, 1024


def _is_tensor(dtype: np.dtype) -> bool:
    return dtype.base.kind in "biufc" and dtype.base.char not in "gG"


def has_samples(array: Described) -> bool:
    entry = array.entry
    return bool(array.parts and entry.size_bytes and entry.shape and all(entry.least_shape or ()))


def main_array(arrays: Sequence[Described]) -> Described:
    """A file's coordinates and labels are of less interest than its data."""
    return max(arrays, key=lambda array: (has_samples(array), array.entry.size_bytes or 0))


class Writer:
    """`file` and `opening_options`, such as a raw file's dtype, are as `open` takes them."""

    def __init__(self, file: str, batch_size: int, opening_options: str = "") -> None:
        self._file, self._batch_size, self._options = file, batch_size, opening_options

    def for_samples(self, dataset: Any, shuffle: Shuffle | None, can_stack: bool = True) -> str:
        kind, options = type(dataset).__name__, ", cache=cache" if _cache_size(shuffle) else ""
        count = min(len(dataset), self._batch_size)
        try:
            samples = dataset.__getitems__(range(count))
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            options += ", allow_pickle=True"
            warning = "# Only if you trust these files: their pickles can run any code."
            lines = [warning, f"dataset = fastloader.{kind}({self._file!r}{options})"]
            return self._program(lines, shuffle, can_stack=False)
        try:
            default_collate(samples)
        except (TypeError, RuntimeError, IndexError):
            can_stack = False
        lines = [f"dataset = fastloader.{kind}({self._file!r}{options})"]
        return self._program(lines, shuffle, can_stack)

    def for_rows(self, array: Described) -> str | None:
        """A sample is a row of this one array."""
        entry = array.entry
        if not has_samples(array) or entry.least_shape:
            return None
        dtype: Any = array.parts[0].dtype
        lines = [f"array = {self._opening(array, repr(entry.key), entry.shuffle)}"]
        if columns := [name for name in dtype.names or () if _is_tensor(dtype[name])]:
            lines += [f"columns = {columns[:_MOST_COLUMNS]!r}"]
            lines += ["dataset = fastloader.ArrayDataset({c: array.view[c] for c in columns})"]
        else:
            lines += ["dataset = fastloader.ArrayDataset(array)"]
        return self._program(lines, entry.shuffle, bool(columns) or _stacks(array))

    def for_file(self, arrays: Sequence[Described]) -> str | None:
        """A sample has the main array and those that go with it, laid out as they suggest."""
        main = main_array(arrays)
        if not has_samples(main):
            return None
        others = [a for a in arrays if a is not main and a.parts and _stacks(a)]
        if not _stacks(main):
            return self.for_rows(main)
        if key_globs.is_glob(main.entry.key) and main.entry.matches > 1:
            return self._for_groups(main, [a for a in others if _owners(a) == _owners(main)])
        if self._options and main.parts[0].dtype.kind in "iu" and _is_long_line(main.entry.shape):
            return self._for_tokens(main)
        rows = main.entry.shape[0]
        # By the parent, since train/x and test/x may be equally long.
        beside = [a for a in others if _group(a) == _group(main) and not a.entry.least_shape]
        fields = [main, *(a for a in beside if has_samples(a) and a.entry.shape[0] == rows)]
        ends = next((a for a in others if _are_episode_ends(a, rows)), None)
        if ends:
            return self._for_joined(fields, self._opening(ends, repr(ends.entry.key), None))
        return self._for_joined(fields, None) if len(fields) > 1 else self.for_rows(main)

    def _for_tokens(self, array: Described) -> str:
        lines = [
            f"tokens = {self._opening(array, 'None', None)}",
            "# A sample is a window of tokens, and the same window one token on.",
            "dataset = fastloader.ArrayDataset(",
            f"    tokens.view[:-1], tokens.view[1:], window={_CONTEXT}, stride={_CONTEXT},",
            "    transform=fastloader.Convert(dtype='int64'),",
            ")",
        ]
        return self._program(lines, None)

    def _for_joined(self, fields: list[Described], episode_ends: str | None) -> str:
        fields = fields[:_MOST_FIELDS]
        shuffle, names = fields[0].entry.shuffle, _field_names(fields)
        lines = ["arrays = {"]
        for name, array in zip(names, fields, strict=True):
            lines += [f"    {name!r}: {self._opening(array, repr(array.entry.key), shuffle)},"]
        lines += ["}"]
        if not episode_ends:
            return self._program([*lines, "dataset = fastloader.ArrayDataset(arrays)"], shuffle)
        lines += [
            f"# A sample is {_STEPS} steps of one episode, padded at its end.",
            f"steps = {{name: range({_STEPS}) for name in arrays}}",
            f"ends = {episode_ends}",
            "dataset = fastloader.ArrayDataset(arrays, steps=steps, episode_ends=ends, pad='edge')",
        ]
        return self._program(lines, shuffle)

    def _for_groups(self, main: Described, others: list[Described]) -> str | None:
        lengths = _extents(main, slice(1))
        in_step = [
            a for a in others if not a.entry.least_shape and _extents(a, slice(1)) == lengths
        ]
        volume = _extents(main, slice(-3, None))
        has_mask = len(volume[0]) == 3 and any(
            _extents(a, slice(-3, None)) == volume for a in others
        )
        is_episodic = len({*lengths}) > 1 or (in_step and not has_mask)
        if not main.entry.least_shape and (is_episodic or main.entry.files > 1):
            fields = [main, *in_step][:_MOST_FIELDS]
            return self._for_joined(fields, f"arrays[{_field_names(fields)[0]!r}].ends")
        return self._for_one_sample_each(main, others)

    def _for_one_sample_each(self, main: Described, others: list[Described]) -> str | None:
        extents = list(zip(*_extents(main, slice(None)), strict=True))
        fixed = next((n for n, each in enumerate(extents) if len({*each}) > 1), len(extents))
        patch = tuple(min(_PATCH_EXTENT, *each) for each in extents[fixed:])
        inside, outside = slice(-len(patch), None), slice(-len(patch) or None)
        fields = [main] + [
            array
            for array in others
            if len({*_extents(array, outside)}) == 1
            and (not patch or _extents(array, inside) == _extents(main, inside))
            and array.entry.size_bytes
        ]
        fields, owners = fields[:_MOST_FIELDS], _owners(main)
        lines = [f"# A sample is {'a random patch of one' if patch else 'one'} of these."]
        lines += [f"names = {self._listing(main, owners)}", "dataset = ConcatDataset("]
        lines += ["    fastloader.ArrayDataset(", "        {"]
        for name, array in zip(_field_names(fields), fields, strict=True):
            rest = _split(array)[1]
            opening = self._opening(array, f"name + {rest!r}" if rest else "name", None)
            lines += [f"            {name!r}: {opening}.view[None],"]
        lines += ["        },", *([f"        random_window={patch},"] if patch else []), "    )"]
        return self._program([*lines, "    for name in names", ")"], None)

    def _listing(self, array: Described, names: list[str]) -> str:
        prefix = folding.shared_start(names).rstrip("0123456789")
        if digits := re.fullmatch(r"\d+", names[0].removeprefix(prefix)):
            first, width = int(digits[0]), len(digits[0])
            numbers = range(first, first + len(names))
            if names == [f"{prefix}{number:0{width}}" for number in numbers]:
                number = "str(n)" if width == 1 else f"str(n).zfill({width})"
                return f"[{prefix!r} + {number} for n in {numbers}]"
        part, (group, slash, _) = array.parts[0], _split(array)[0].rpartition("/")
        if part.format == "HDF5" and part.store and part.store.is_local and part.file == self._file:
            import h5py

            with h5py.File(self._file, "r") as file:
                listed = [group + slash + name for name in file.get(group or "/", ())]
            if {*listed} == {*names}:
                opened = f"h5py.File({self._file!r}, 'r')[{group or '/'!r}]"
                return f"[{group + slash!r} + name for name in {opened}]"
        return repr(names)

    def _opening(self, array: Described, key: str, shuffle: Shuffle | None) -> str:
        cache = "cache=cache" if _cache_size(shuffle) else ""
        arguments = repr(self._file), "" if key == "None" else key, self._options, cache
        return f"fastloader.open({', '.join(filter(None, arguments))})"

    def _program(self, body: list[str], shuffle: Shuffle | None, can_stack: bool = True) -> str:
        lines = ["import fastloader"]
        if any(" in h5py.File(" in line for line in body):
            lines += ["import h5py"]
        if "dataset = ConcatDataset(" in body:
            lines += ["from torch.utils.data import ConcatDataset"]
        size = _cache_size(shuffle)
        lines += ["", *([f"cache = fastloader.Cache({size!r})"] if size else []), *body]
        order = "shuffle=True"
        if shuffle and shuffle.needs_sampler:
            lines += [
                "sampler = fastloader.ChunkShuffleSampler(dataset)  # set_epoch() each epoch."
            ]
            order = "sampler=sampler"
        collate = "" if can_stack else "collate_fn=list"
        options = [f"batch_size={self._batch_size}", order, "num_workers='auto'", collate]
        loader = f"loader = fastloader.DataLoader(dataset, {', '.join(filter(None, options))})"
        return "\n".join([*lines, loader])


def _cache_size(shuffle: Shuffle | None) -> str | None:
    wanted_bytes = shuffle.cache_bytes_wanted if shuffle else None
    return None if wanted_bytes is None else size_argument(wanted_bytes)


def _stacks(array: Described) -> bool:
    return _is_tensor(array.parts[0].dtype)


def _is_long_line(shape: Shape) -> bool:
    return len(shape) == 1 and shape[0] > 2 * _CONTEXT


def _group(array: Described) -> str:
    return (array.entry.key or "").rpartition("/")[0]


def _extents(array: Described, axes: slice) -> list[Shape]:
    return [part.shape[axes] for part in array.parts]


def _split(array: Described) -> tuple[str, str]:
    """Splits its key after the last glob, as in ("data/demo_*", "/obs/image")."""
    levels = (array.entry.key or "").split("/")
    count = max((n for n, level in enumerate(levels, 1) if key_globs.is_glob(level)), default=0)
    return "/".join(levels[:count]), "".join(f"/{level}" for level in levels[count:])


def _owners(array: Described) -> list[str]:
    return [(key or "").removesuffix(_split(array)[1]) for key in array.keys]


def _field_names(fields: list[Described]) -> list[str]:
    paths = [_split(array)[1].strip("/") or "x" for array in fields]
    names = [path.rpartition("/")[2] for path in paths]
    return names if len({*names}) == len(names) else paths


def _are_episode_ends(array: Described, rows: int) -> bool:
    entry, part = array.entry, array.parts[0]
    is_named = (entry.key or "").endswith("episode_ends") and len(array.parts) == 1
    if not (is_named and len(entry.shape) == 1 and entry.size_bytes and part.dtype.kind in "iu"):
        return False
    part.prepare()
    ends = part.read_any_box((slice(0, entry.shape[0]),)).astype(np.int64)
    return bool(ends[-1] == rows and (np.diff(ends, prepend=0) > 0).all())
