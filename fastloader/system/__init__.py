"""Hides what differs between operating systems. Each platform's file offers the same names.

A *descriptor* is what `fileno()` gives. A *handle* is what the system, and so the extension, knows
an open thing by. They are the same number everywhere but on Windows. posix.py has the docstrings.
"""

import sys

if sys.platform == "win32":
    from fastloader.system.windows import *  # noqa: F403
else:
    from fastloader.system.posix import *  # noqa: F403
