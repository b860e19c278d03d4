"""Refuses to join arrays whose files say that their numbers mean different things."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader.readers.datasets import units
from fastloader.readers.formats.meaning import Axis, Meaning, plain
from fastloader.readers.formats.part import Part

_WAY_OUT = "If that is meant, pass check_join=False."
# Other numbers on such an axis are other columns, and not another place.
_LEVELS = re.compile(r"(?i)p?lev(el)?s?|(isobaric|pressure)\w*|bands?|channels?|wavelengths?")
_LONGITUDES = re.compile(r"(?i)lon(gitude)?s?")
_RECENT_GRIDS = 256


class Disagreement(ValueError):
    """Arrays have shapes that would join, but their numbers mean different things."""


class Member(NamedTuple):
    label: str
    meaning: Meaning
    glob: Hashable  # It is None unless its order came from a pattern.


class _Claim(NamedTuple):
    """Two claims on one topic must have the same value."""

    topic: Hashable
    what: str
    value: Any
    shown: Any
    is_of_a_place: bool = False  # Then its topic differs from tile to tile.


class _Grids:
    """Tells which coordinates are the same but for rounding, as in single and double precision."""

    def __init__(self) -> None:
        self._recent: deque[tuple[np.ndarray, float]] = deque(maxlen=_RECENT_GRIDS)

    def identify(self, values: np.ndarray, wraps: bool) -> tuple[bytes, bytes]:
        """Returns digests of the set of values, and of their order."""
        ordered = np.sort(values)
        if values.dtype.kind in "iuf":
            steps = np.diff(ordered := ordered.astype(float))
            slack = np.median(steps) / 100 if len(steps) else abs(ordered[0]) * 1e-6
            slack = min(slack, 0.25) if (ordered % 1 == 0).all() else slack
            values = (values + slack) % 360 - slack if wraps else values
            ordered = self._known(np.sort(values).astype(float) + 0, slack)
        return _digest(ordered), _digest(np.argsort(values, kind="stable"))

    def _known(self, ordered: np.ndarray, slack: float) -> np.ndarray:
        for known, its_slack in self._recent:
            most = min(slack, its_slack)
            is_near = len(known) == len(ordered) and abs(known[0] - ordered[0]) <= most
            if is_near and np.abs(known - ordered).max() <= most:
                return known
        self._recent.appendleft((ordered, slack))
        return ordered


def check_agreement(members: Iterable[Member]) -> None:
    """Raises Disagreement if two files contradict each other. One that is silent agrees."""
    claims: dict[Hashable, tuple[str, _Claim]] = {}
    latest: dict[Hashable, tuple[str, Axis]] = {}
    grids: defaultdict[int, _Grids] = defaultdict(_Grids)
    for label, meaning, glob in members:
        made = [*_claims_of(meaning, grids)]
        for claim in made:
            first_label, first = claims.setdefault(claim.topic, (label, claim))
            if first is not claim and first.value != claim.value:
                raise Disagreement(
                    f"Cannot join {first_label} and {label}: they differ in {claim.what}, "
                    f"{_contrast(first.shown, claim.shown)}. {_WAY_OUT}"
                )
        if glob is not None and _is_time(times := meaning.axes.get(0, Axis())):
            # Each tile, and each member of an ensemble, has times of its own.
            tile = (claim.topic for claim in made if claim.is_of_a_place)
            others = (repr(it) for it in meaning.beside.values() if not isinstance(it, list))
            if (place := (glob, *tile, *others)) in latest:
                _check_rising(*latest[place], label, times)
            latest[place] = label, times


def members_of(parts: Sequence[Part]) -> Iterator[Member]:
    """Describes the matches of one glob. An empty file has nothing to agree on."""
    for part in parts:
        if part.shape[:1] != (0,) and not part.continues_last:
            yield Member(part.label, part.meaning(), id(parts))


def _claims_of(meaning: Meaning, grids: defaultdict[int, _Grids]) -> Iterator[_Claim]:
    yield from _stated(meaning.facts, "their {}")
    for name, labels in meaning.beside.items():
        if isinstance(labels, list):
            yield _Claim((name, "beside"), f"the labels in {name!r}", labels, labels)
    for number, axis in meaning.axes.items():
        if axis.name is not None:
            yield from _stated({"name": axis.name}, f"the {{}} of axis {number}")
        # The array's values do not depend on how its rows, or its columns, are dated.
        if number and not units.are_dates(axis.attributes.get("units")):
            yield from _stated(axis.attributes, f"the {{}} of axis {number}")
        if number and axis.values is not None:
            yield from _claims_of_values(number, axis, axis.values, grids[number])


def _claims_of_values(
    number: int, axis: Axis, values: np.ndarray, grids: _Grids
) -> Iterator[_Claim]:
    title = f"axis {number}" if axis.name is None else f"{axis.name!r} (axis {number})"
    if values.dtype.kind not in "iufmM":
        labels = [*map(plain, values.tolist())]
        yield _Claim((number, "labels"), f"the labels of {title}", labels, labels)
        return
    what, shown = f"the order of {title}", values.tolist()
    if len(values) > 1 and np.ptp(steps := np.sign(np.diff(values).astype(float))) == 0:
        yield _Claim((number, "direction"), what, steps[0], shown)
    unit, name = units.canonical(axis.attributes.get("units")), axis.name or ""
    wraps = unit == "degrees_east" or bool(_LONGITUDES.fullmatch(name))
    members, order = grids.identify(values, wraps)
    yield _Claim((number, members), what, order, shown, is_of_a_place=True)
    if unit in ("Pa", "hPa") or _LEVELS.fullmatch(name):
        yield _Claim((number, "levels"), f"the values of {title}", members, shown)


def _stated(facts: Any, what: str) -> Iterator[_Claim]:
    for name, given in facts.items():
        value = given
        if name == "calendar":
            value = units.calendar(given)
        elif name == "units":
            value = units.canonical(given)
        if name not in ("axis", "bounds") and given != "":
            yield _Claim(what.format(name), what.format(name), value, given)


def _contrast(one: Any, other: Any) -> str:
    if not (isinstance(one, list) and isinstance(other, list)):
        return f"{one!r:.200} against {other!r:.200}"
    pairs = enumerate(zip(one, other, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
    return f"{one[at : at + 3]!r:.200} against {other[at : at + 3]!r:.200} from position {at}"


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.tobytes(), digest_size=16).digest()


def _is_time(axis: Axis) -> bool:
    if axis.values is None or axis.values.dtype.kind not in "iufM":
        return False
    is_dated = axis.values.dtype.kind == "M" or units.are_dates(axis.attributes.get("units"))
    return is_dated or axis.attributes.get("axis") == "T" or str(axis.name).lower() == "time"


def _seconds(axis: Axis, value: Any) -> Any:
    if value.dtype.kind == "M":
        return None
    return units.seconds(value.item(), *map(axis.attributes.get, ("units", "calendar")))


def _check_rising(label_before: str, before: Axis, label: str, after: Axis) -> None:
    assert before.values is not None and after.values is not None
    earlier, later = before.values[-1], after.values[0]
    unit, other = (axis.attributes.get("units") for axis in (before, after))
    ends, starts = f"{earlier} {unit or ''}".strip(), f"{later} {other or ''}".strip()
    is_known = (earlier.dtype.kind == "M") == (later.dtype.kind == "M")
    if unit != other:
        earlier, later = _seconds(before, earlier), _seconds(after, later)
        is_known = None not in (earlier, later) and units.are_dates(unit) == units.are_dates(other)
    elif (
        is_known
        and later.dtype.kind != "M"
        and not units.are_dates(unit)
        and later == before.values[0]
    ):
        return  # Each run of a simulation counts from the same start.
    if not (is_known and later > earlier):
        fault = "do not rise" if is_known else "cannot be compared"
        raise Disagreement(
            f"Cannot join {label_before} and {label} in the order of their names: their times "
            f"{fault}. The first ends at {ends}, and the second starts at {starts}. Pass a list "
            f"in the order that you mean. {_WAY_OUT}"
        )
