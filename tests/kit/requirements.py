"""Skips for a missing library, which `--require-libraries` turns into failures."""

import re
from importlib.util import find_spec

import pytest

MISSING = "could not import"  # pytest.importorskip begins with these words too.


def require(*libraries):
    """Skips unless all are installed. Unlike pytest.importorskip, it imports none of them."""
    for name in libraries:
        if find_spec(name) is None:
            pytest.skip(f"{MISSING} {name!r}: it is not installed")


def is_for_a_missing_library(reason):
    """pytest.importorskip has other words for a release that is too old, which counts too."""
    return bool(re.search(rf"{MISSING}|has __version__", reason))
