"""What the state is of the libraries' objects that keep it in C or beside caches: see libraries.py.

Nothing here imports a library. An adapter runs only on an object that the user has made.
"""

import gc
import sys
from typing import Any

from fastloader._core import Tape
from fastloader.reuse import buffers
from fastloader.reuse.snapshot import Identity, Spot, Visitor, pairs

_PIXEL_BYTES = 30  # Copying a pixel out takes as long as hashing this many bytes.


def visit_constant(spot: Spot, _: object) -> None:
    """Of a type whose instances cannot change."""
    spot.pin()


def all_but(ending: str) -> Visitor:
    """Makes the visitor of a plain object that passes over the attribute whose name ends so."""

    def names(holder: Any) -> list[str]:
        return [name for name in vars(holder) if not name.endswith(ending)]

    def write(holder: Any, saved: list[Any]) -> None:
        for name in names(holder):
            del vars(holder)[name]
        vars(holder).update(pairs(saved))

    def visit(spot: Spot, _: object) -> None:
        spot.track(lambda it: [*names(it), *map(vars(it).get, names(it))], write, "attributes")
        spot.track(lambda it: [type(it)])

    return visit


def visit_part_of_monai(spot: Spot, _: object) -> None:
    """A reader notes its files for each call, and a transform its tracing on first use."""

    def members(part: Any) -> list[Any]:
        scratch = ("_tracing", "tracing") if hasattr(type(part), "tracing") else ("filenames",)
        names = [name for name in vars(part) if name not in scratch]
        return [*names, *map(vars(part).get, names)]

    def is_tracing(part: Any) -> object:
        plain = vars(part).get("tracing", getattr(type(part), "tracing", True))  # Or a property.
        return plain is not False and getattr(vars(part).get("_tracing"), "value", True)

    spot.track(members, layout="attributes")
    spot.track(lambda it: [type(it), is_tracing(it)])


def visit_pixels(spot: Spot, core: Any) -> None:
    """Of the compiled object behind a Pillow image."""
    from fastloader.compat.pillow_internals import bytes_of

    size_bytes = _PIXEL_BYTES * core.size[0] * core.size[1]
    spot.probe(lambda it: (it.mode, it.size))
    buffers.probe_content(spot, size_bytes, lambda it: buffers.digest_buffer(bytes_of(it)))


def visit_database(spot: Spot, _: object) -> None:
    """Of a connection to SQLite. What others write to its file is a change of that file."""
    spot.probe(Identity)
    spot.probe(lambda it: it.total_changes)


def visit_view_of_dict(spot: Spot, _: object) -> None:
    spot.track(lambda it: [type(it), *gc.get_referents(it)])


def visit_hidden(spot: Spot, node: object) -> None:
    raise spot.uncomparable(f"is a {type(node).__name__}, whose state cannot be seen")


def visit_frame(spot: Spot, _: object) -> None:
    """A DataFrame or Series, without the caches that reading it fills."""

    def parts(frame: Any) -> list[Any]:
        manager = frame._mgr
        own = [value for name, value in vars(frame).items() if not name.startswith("_")]
        own = [value for value in own if not type(value).__module__.startswith("pandas.core.")]
        values = [block.values for block in manager.blocks]
        return [*manager.axes, *values, frame.attrs, vars(frame).get("_name"), *own]

    def places(frame: Any) -> object:
        columns = [block.mgr_locs for block in frame._mgr.blocks] if frame.ndim == 2 else []
        return [each.as_array.tobytes() for each in columns], frame.flags.allows_duplicate_labels

    spot.track(parts)
    spot.probe(places)


def visit_index(spot: Spot, index: Any) -> None:
    if hasattr(index, "_range"):
        spot.probe(lambda it: (it.start, it.stop, it.step))
    elif hasattr(index, "_codes"):
        spot.track(lambda it: [*it._levels, *it._codes])
    else:
        spot.track(lambda it: [it._data])
    spot.track(lambda it: list(it.names))


def visit_pandas_array(spot: Spot, array: Any) -> None:
    for names in (("_pa_array",), ("_ndarray",), ("_data", "_mask"), ("_left", "_right")):
        if all(hasattr(array, name) for name in names):
            break
    else:
        raise spot.uncomparable(f"is a {type(array).__name__}, whose state cannot be seen")
    spot.track(lambda it: [it.dtype, *(getattr(it, name) for name in names)])


def visit_categories(spot: Spot, _: object) -> None:
    spot.track(lambda it: [it.categories, it.ordered])


def _use(tokenizer: Any) -> tuple[Any, ...]:
    """What transformers sets anew for each call."""
    return tokenizer.truncation, tokenizer.padding, tokenizer.encode_special_tokens


def _set_use(tokenizer: Any, saved: tuple[Any, ...]) -> None:
    truncation, padding, tokenizer.encode_special_tokens = saved
    tokenizer.enable_truncation(**truncation) if truncation else tokenizer.no_truncation()
    tokenizer.enable_padding(**padding) if padding else tokenizer.no_padding()


def visit_tokenizer(spot: Spot, tokenizer: Any) -> None:
    def steps(it: Any) -> object:
        parts = it.normalizer, it.pre_tokenizer, it.post_processor, it.decoder
        added = {
            number: token.__getstate__() for number, token in it.get_added_tokens_decoder().items()
        }
        # A part that is written in Python refuses this, so it cannot be compared.
        return [None if part is None else part.__getstate__() for part in parts], added

    spot.probe(_use, _set_use)
    spot.probe(steps)
    spot.spend(tokenizer.get_vocab_size(with_added_tokens=False) * 0.2e-6)
    spot.probe(lambda it: it.model.__getstate__(), flags=Tape.SLOW)


def visit_added_token(spot: Spot, _: object) -> None:
    spot.probe(lambda it: it.__getstate__())


def visit_lmdb_environment(spot: Spot, _: object) -> None:
    # Its data is a shared map, so workers see what is written. They cannot follow a new size.
    spot.probe(Identity)
    spot.probe(lambda it: it.info()["map_size"])


def visit_lmdb_transaction(spot: Spot, transaction: Any) -> None:
    lmdb = sys.modules["lmdb"]
    try:
        transaction.delete(b"")  # It does not say whether it may write. No key is empty.
    except lmdb.ReadonlyError:
        spot.probe(Identity)
        spot.probe(lambda it: it.id())
        return
    except lmdb.BadValsizeError:
        pass
    raise spot.uncomparable("is an LMDB transaction that may write")
