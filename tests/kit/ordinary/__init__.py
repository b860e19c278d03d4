"""The ordinary programs: small jobs as their libraries' tutorials write them, on generated data.

The tests compare them with torch, and the benchmark times them. Each is a function of a `Setting`,
which has the one import that differs, the loader's options, and a watcher of the loop.
"""

from ordinary import loops, other, text, vision
from ordinary.setting import PROGRAMS, Setting, Watcher

__all__ = ["PROGRAMS", "Setting", "Watcher", "loops", "other", "text", "vision"]
