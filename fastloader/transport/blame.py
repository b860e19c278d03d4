"""Which part of an object could not be pickled."""

from typing import Any

from fastloader.survey.reachable import reachable

_MOST_OBJECTS = 2_000_000


def name_of(culprit: object, roots: dict[str, Any]) -> str:
    """`culprit` is the last object that the pickler asked its `reducer_override` about."""
    for found in reachable(roots, _MOST_OBJECTS, follows_code=True):
        if found.value is culprit:
            return found.path
    return f"a {type(culprit).__name__} in {' or '.join(roots)}"
