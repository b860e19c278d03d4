"""The ordinary programs, on generated data.

PROGRAMS has small jobs as their libraries' tutorials write them, and PROJECTS has the pipelines
that other projects train with. The tests compare them with torch, and the benchmarks time them.
Each is a function of a `Setting`, which has the one import that differs, the loader's options, and
a watcher of the loop.
"""

import os

from ordinary import (
    classifiers,
    detectors,
    domains,
    loops,
    other,
    repeating,
    text,
    unlabelled,
    vision,
)
from ordinary.setting import PROGRAMS, PROJECTS, REPEATING, Setting, Watcher

__all__ = ["PROGRAMS", "PROJECTS", "REPEATING", "Setting", "Watcher"]
__all__ += ["classifiers", "detectors", "domains", "loops", "other", "repeating", "text"]
__all__ += ["unlabelled", "vision"]

# No library may go online, or install a package.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    NO_ALBUMENTATIONS_UPDATE="1",
    YOLO_AUTOINSTALL="0",
    YOLO_OFFLINE="1",
    YOLO_VERBOSE="0",
)
