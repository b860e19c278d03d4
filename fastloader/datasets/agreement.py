"""Refuses to join arrays whose files say that their numbers mean different things."""

from __future__ import annotations

import datetime
import hashlib
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader.formats.meaning import Axis, Meaning, plain
from fastloader.formats.part import Part

_WAY_OUT = "If that is meant, pass check_join=False."
_SINCE = re.compile(
    r"(?P<unit>[a-z]+) +since +(\d{1,4})-(\d{1,2})-(\d{1,2})"
    r"(?:[ t]+(\d{1,2})(?::(\d{1,2})(?::(\d{1,2}(?:\.\d*)?))?)?)? *(?:z|utc|gmt|\+0+(?::00)?)?"
)
_SECONDS_IN = {
    **dict.fromkeys(("day", "d"), 86400),
    **dict.fromkeys(("hour", "hr", "h"), 3600),
    **dict.fromkeys(("minute", "min"), 60),
    **dict.fromkeys(("second", "sec", "s"), 1),
    **{"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9},
}
_CALENDARS = {
    **dict.fromkeys(("gregorian", "proleptic_gregorian"), "standard"),
    **{"365_day": "noleap", "366_day": "all_leap"},
}


class Disagreement(ValueError):
    """The arrays have shapes that would join."""


class Member(NamedTuple):
    label: str
    meaning: Meaning
    glob: Hashable  # Shared by those whose order came from one pattern, or else None.


class _Claim(NamedTuple):
    """Two claims on one topic must have the same value."""

    topic: Hashable
    what: str
    value: Any
    shown: Any


def check_agreement(members: Iterable[Member]) -> None:
    """What only one file states is no difference."""
    claims: dict[Hashable, tuple[str, _Claim]] = {}
    latest: dict[Hashable, tuple[str, Axis]] = {}
    for label, meaning, glob in members:
        for claim in _claims_of(meaning):
            first_label, first = claims.setdefault(claim.topic, (label, claim))
            if first is not claim and first.value != claim.value:
                raise Disagreement(
                    f"Cannot join {first_label} and {label}: they differ in {claim.what}, "
                    f"{_contrast(first.shown, claim.shown)}. {_WAY_OUT}"
                )
        if glob is not None and _is_time(times := meaning.axes.get(0, Axis())):
            # Each tile has times of its own.
            place = glob, *(_digest(axis.values) for n, axis in meaning.axes.items() if n)
            if place in latest:
                _check_rising(*latest[place], label, times)
            latest[place] = label, times


def members_of(parts: Sequence[Part]) -> Iterator[Member]:
    """Of the matches of one glob. An empty file has nothing to agree on."""
    for part in parts:
        if part.shape[:1] != (0,) and not part.continues_last:
            yield Member(part.label, part.meaning(), id(parts))


def _claims_of(meaning: Meaning) -> Iterator[_Claim]:
    yield from _stated(meaning.facts, "their {}")
    for number, axis in meaning.axes.items():
        if axis.name is not None:
            yield from _stated({"name": axis.name}, f"the {{}} of axis {number}")
        if number == 0:  # The array's values do not depend on how its rows are dated.
            continue
        yield from _stated(axis.attributes, f"the {{}} of axis {number}")
        if (values := axis.values) is None:
            continue
        title = f"axis {number}" if axis.name is None else f"{axis.name!r} (axis {number})"
        if values.dtype.kind not in "iufmM":
            labels = [*map(plain, values.tolist())]
            yield _Claim((number, "labels"), f"the labels of {title}", labels, labels)
            continue
        what, shown = f"the order of {title}", values.tolist()
        if len(values) > 1 and np.ptp(steps := np.sign(np.diff(values).astype(float))) == 0:
            yield _Claim((number, "direction"), what, steps[0], shown)
        if re.fullmatch(r"degrees?_?(east|E)", str(axis.attributes.get("units"))):
            values = values % 360
        yield _Claim((number, _digest(np.sort(values))), what, _digest(values), shown)


def _stated(facts: Any, what: str) -> Iterator[_Claim]:
    for name, given in facts.items():
        value = given
        if name == "calendar":
            value = _calendar(given)
        elif name == "units":
            value = _epoch(given) or given
        if name != "axis" and given != "":
            yield _Claim(what.format(name), what.format(name), value, given)


def _contrast(one: Any, other: Any) -> str:
    if not (isinstance(one, list) and isinstance(other, list)):
        return f"{one!r:.200} against {other!r:.200}"
    pairs = enumerate(zip(one, other, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
    return f"{one[at : at + 3]!r:.200} against {other[at : at + 3]!r:.200} from position {at}"


def _digest(values: np.ndarray | None) -> bytes | None:
    if values is None or values.dtype.kind not in "iufmM":
        return None
    # One file may have in single precision what another has in double. Adding turns -0 into 0.
    same_type = values.astype("f4") + 0 if values.dtype.kind in "iuf" else values
    return hashlib.blake2b(same_type.tobytes(), digest_size=16).digest()


def _calendar(name: Any) -> str:
    return _CALENDARS.get(str(name).lower(), str(name).lower())


def _epoch(units: Any) -> tuple[float, ...] | None:
    """Of "hours since 1900-01-01": the unit in seconds, and the year, month, day and second."""
    match = _SINCE.fullmatch(str(units).lower())
    unit_s = match and _SECONDS_IN.get(match["unit"].removesuffix("s") or "s")
    if not (match and unit_s):
        return None
    year, month, day, hour, minute, second = (float(n or 0) for n in match.groups()[1:])
    return unit_s, year, month, day, 3600 * hour + 60 * minute + second


def _is_time(axis: Axis) -> bool:
    if axis.values is None or axis.values.dtype.kind not in "iufM":
        return False
    is_dated = axis.values.dtype.kind == "M" or " since " in str(axis.attributes.get("units"))
    return is_dated or axis.attributes.get("axis") == "T" or str(axis.name).lower() == "time"


def _seconds(axis: Axis) -> Any:
    """Its times, counted from the start of its calendar. None if its units are not understood."""
    if (epoch := _epoch(axis.attributes.get("units"))) is None or axis.values is None:
        return None
    unit_s, second = epoch[0], epoch[4]
    year, month, day = map(int, epoch[1:4])
    calendar = _calendar(axis.attributes.get("calendar", "standard"))
    try:
        if calendar == "360_day":
            days = 360 * year + 30 * month + day
        elif calendar in ("noleap", "all_leap"):
            like, length = (1, 365) if calendar == "noleap" else (4, 366)
            days = length * year + datetime.date(like, month, day).timetuple().tm_yday
        else:
            days = datetime.date(year, month, day).toordinal()
    except ValueError:
        return None
    return axis.values * unit_s + (86400.0 * days + second)


def _check_rising(label_before: str, before: Axis, label: str, after: Axis) -> None:
    earlier: Any = before.values
    later: Any = after.values
    units = [axis.attributes.get("units") for axis in (before, after)]
    ends, starts = f"{earlier[-1]} {units[0] or ''}".strip(), f"{later[0]} {units[1] or ''}".strip()
    if units[0] != units[1]:
        earlier, later = _seconds(before), _seconds(after)
    is_known = earlier is not None and later is not None and earlier.dtype.kind == later.dtype.kind
    if not (is_known and later[0] > earlier[-1]):
        fault = "do not rise" if is_known else "cannot be compared"
        raise Disagreement(
            f"Cannot join {label_before} and {label} in the order of their names: their times "
            f"{fault}. The first ends at {ends}, and the second starts at {starts}. Pass a list "
            f"in the order that you mean. {_WAY_OUT}"
        )
