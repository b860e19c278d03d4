"""Parses and prints sizes as people write them: 1048576, "4GiB", "4 gb" or "25%"."""

import math
import numbers
import re
import warnings
from collections.abc import Callable

from fastloader.compat.frames import users_stack_level

_MOST_MEANT_WITH_A_UNIT = 1 << 14
_SIZE = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(%|b|bytes?|([kmgtp])(i?)b?)?")


def parse_size(size: object, argument: str, whole_bytes: Callable[[], int]) -> int:
    """A percentage is of `whole_bytes()`. "GB" is 10**9 bytes, and "GiB" and "G" are 2**30."""
    forms = 'a number of bytes, or a string such as "4GiB", "500 MB" or "25%"'
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"{argument} must be {forms}, but got {size!r}.")
    unit = None
    if not isinstance(size, str):
        amount = float(size)
    elif match := _SIZE.fullmatch(size.strip().lower()):
        number, unit, prefix, is_binary = match.groups()
        amount = float(number.replace("_", ""))
        if unit == "%":
            if amount > 100:
                raise ValueError(f"{argument} cannot be over 100%, but got {size!r}.")
            amount *= whole_bytes() / 100
        elif prefix:
            amount *= (1024 if is_binary or unit == prefix else 1000) ** ("kmgtp".index(prefix) + 1)
    else:
        amount = math.nan
    if not (amount == 0 or 1 <= amount < 2**62):
        raise ValueError(f"{argument} must be {forms}, but got {size!r}.")
    if unit is None and 0 < amount <= _MOST_MEANT_WITH_A_UNIT:
        warnings.warn(
            f"{argument} is {amount:g} bytes, which holds next to nothing. Give a unit: "
            f'"{amount:g}GiB" or "{amount:g}MiB".',
            stacklevel=users_stack_level(),
        )
    return round(amount)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} TiB"


def size_argument(size_bytes: int) -> str:
    """Rounds a size up to one that a user would type."""
    mebibytes = -(-size_bytes // 2**20)
    return f"{mebibytes // 1024}GiB" if mebibytes % 1024 == 0 else f"{mebibytes}MiB"
