"""Lets any fast path say that it cannot apply."""


class Declined(Exception):
    """A fast path gives way to a plainer one. The text says why, in words for `stats()`."""


def decline_if(obstacle: str | None) -> None:
    if obstacle:
        raise Declined(obstacle)
