"""Parses CF's units and times, as far as it takes to compare those of two files."""

import datetime
import re
from fractions import Fraction
from typing import Any, NamedTuple

_TIME = re.compile(
    r"(?P<unit>[a-z]+)(?: +since +(?P<year>\d{1,4})-(?P<month>\d{1,2})(?:-(?P<day>\d{1,2}))?"
    r"(?:[ t]+(?P<hour>\d{1,2})(?::(?P<minute>\d{1,2})(?::(?P<second>\d{1,2}(?:\.\d+)?))?)?)?"
    r" *(?:z|utc|gmt|(?P<sign>[-+]?)(?P<zone_hour>\d{1,2}):?(?P<zone_minute>\d\d)?)?)?"
)
_SECONDS_IN: dict[str, int | Fraction] = {
    **dict.fromkeys(("day", "d"), 86400),
    **dict.fromkeys(("hour", "hr", "h"), 3600),
    **dict.fromkeys(("minute", "min"), 60),
    **dict.fromkeys(("second", "sec", "s"), 1),
    "millisecond": Fraction(1, 10**3),
    "microsecond": Fraction(1, 10**6),
    "nanosecond": Fraction(1, 10**9),
}
_CALENDARS = {
    **dict.fromkeys(("gregorian", "proleptic_gregorian"), "standard"),
    **{"365_day": "noleap", "366_day": "all_leap"},
}
_SPELLINGS = [
    (r"(?i)^(deg(rees?)?[_ ]?)?k(elvins?)?$", "K"),
    (r"(?i)^((deg(rees?)?[_ ]?|°)c|(deg(rees?)?[_ ]?)?celsius)$", "degC"),
    (r"^degrees?_?(east|E)$", "degrees_east"),
    (r"^degrees?_?(north|N)$", "degrees_north"),
    (r"^(mb|mbar|millibars?)$", "hPa"),
    (r"^met(er|re)s?$", "m"),
    (r"\*\*|\^", ""),
    (r" */ *([A-Za-z]+)(\d)", r" \1-\2"),
    (r" */ *([A-Za-z]+)", r" \1-1"),
    (r"(?<=\w)[.*](?=[A-Za-z])", " "),
]


class _Clock(NamedTuple):
    unit_s: int | Fraction
    date: tuple[int, int, int] | None
    start_s: Fraction  # It counts from that date's midnight, in UTC.


def calendar(name: Any) -> str:
    return _CALENDARS.get(str(name).lower(), str(name).lower())


def canonical(units: Any) -> Any:
    """Gives equal values for the usual spellings of one unit."""
    if not isinstance(units, str):
        return units
    if clock := _clock(units):
        return clock
    for pattern, replacement in _SPELLINGS:
        units = re.sub(pattern, replacement, units)
    return units


def are_dates(units: Any) -> bool:
    return " since " in str(units)


def _clock(units: Any) -> _Clock | None:
    text = str(units)
    match = _TIME.fullmatch(text) or (" " in text and _TIME.fullmatch(text.lower()))
    if not match or not (unit_s := _SECONDS_IN.get(match["unit"].removesuffix("s") or "s")):
        return None
    if match["year"] is None:
        return _Clock(unit_s, None, Fraction())
    hour, minute, second, zone_hour, zone_minute = (
        Fraction(match[part] or 0)
        for part in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    zone_s = (3600 * zone_hour + 60 * zone_minute) * (-1 if match["sign"] == "-" else 1)
    date = int(match["year"]), int(match["month"]), int(match["day"] or 1)
    return _Clock(unit_s, date, 3600 * hour + 60 * minute + second - zone_s)


def seconds(value: float, units: Any, its_calendar: Any) -> Fraction | None:
    """Counts exactly from the start of the calendar, or gives None for unknown units."""
    if (clock := _clock(units)) is None:
        return None
    try:
        days = _days(*clock.date, calendar(its_calendar)) if clock.date else 0
        return Fraction(value) * clock.unit_s + 86400 * days + clock.start_s
    except (ValueError, OverflowError):
        return None


def _days(year: int, month: int, day: int, kind: str) -> int:
    if kind == "360_day":
        return 360 * year + 30 * month + day
    if kind in ("noleap", "all_leap"):
        like, length = (1, 365) if kind == "noleap" else (4, 366)
        return length * year + datetime.date(like, month, day).timetuple().tm_yday
    return datetime.date(year, month, day).toordinal()
