"""Runs an unchanged script under `patch()`, for `fastloader run`.

This process becomes `python SCRIPT`, so arguments, signals, tracebacks and the exit status are the
script's own. The patch comes in through `startup/sitecustomize.py`, and so also reaches the ranks
that the script starts.
"""

import argparse
import errno
import importlib.util
import os
import re
import sys
from pathlib import Path

from fastloader import system
from fastloader.cli import run_report
from fastloader.readers.storage.sizes import parse_size
from fastloader.system.resources import memory_limit_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] [--cache SIZE] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--cache", metavar="SIZE", help="keep what is the same in every epoch, in 50%% or 8GiB"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "words", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER, help="as you would give python"
    )
    parser.set_defaults(misused=parser.error)


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    is_python = words and re.fullmatch(r"python[\d.]*", words[0]) and not os.path.exists(words[0])
    if is_python and not args.is_module:  # The old command line, with `fastloader run` put first.
        args.is_module = words[1:2] == ["-m"]
        words = words[2:] if args.is_module else words[1:]
    if not words:
        args.misused("name a script, or a module after -m")
    _check_exists(words[0], args.is_module)
    if args.cache is not None:
        parse_size(args.cache, "--cache", memory_limit_bytes)
    startup = str(Path(__file__).with_name("startup"))
    inherited = os.environ.get("PYTHONPATH")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([startup, inherited]) if inherited else startup,
        run_report.VARIABLE: "json" if args.json else "text",
        run_report.CACHE_VARIABLE: args.cache or "",
    }
    environment.pop(run_report.SCRIPT_VARIABLE, None)
    command = [sys.executable, *(["-m"] if args.is_module else []), *words]
    system.become(command, environment)


def _check_exists(name: str, is_module: bool) -> None:
    if is_module:
        sys.path.insert(0, os.getcwd())
        package = name.partition(".")[0]  # To look deeper would import it.
        if not package or importlib.util.find_spec(package) is None:
            raise ValueError(f"There is no module named {name!r}.")
    elif name != "-" and not os.path.exists(name):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
