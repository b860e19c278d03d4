"""Implements the `fastloader` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`. It is given
`--json`, and whatever it raises is shown as one line.
"""

import argparse
import importlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

_COMMANDS = {
    "demo": "compare with torch's loader on generated data",
    "run": "run an unchanged script with this loader in place of torch's, and print its stats",
    "inspect": "show how a file's arrays are stored, and how to load them well",
    "bench": "time your own data under torch's loader and this one",
    "check": "test which fast paths work on this machine, and say why the others do not",
}
_OPTION = re.compile(r"^--[\w-]+")
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="fastloader", description="A faster torch DataLoader.")
    parser.add_argument("--version", action="version", version=f"fastloader {version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        if name == chosen:  # Only this one is imported: some need large libraries.
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def version() -> str:
    try:
        return importlib.metadata.version("fastloader")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def one_line(error: Exception) -> str:
    # str() of a KeyError is the repr of its argument.
    text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and "Traceback (most recent call last)" in text:
        lines = [lines[0], lines[-1]]  # A worker's error: where it was caught, and what it said.
    text = " ".join(lines)
    speaks_for_itself = text and isinstance(error, OSError | ValueError | KeyError | RuntimeError)
    return text if speaks_for_itself else f"{type(error).__name__}: {text}".rstrip(": ")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    if chosen != "run":  # Whose options are the script's. torch's users type --batch_size.
        arguments = [_OPTION.sub(lambda name: name[0].replace("_", "-"), it) for it in arguments]
    try:
        args = _parser(chosen).parse_args(arguments)
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As under `| head`. Python would complain again while exiting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except Exception as error:
        if os.environ.get("FASTLOADER_TRACEBACK"):
            raise
        print(f"fastloader {chosen}: error: {one_line(error)}", file=sys.stderr)
        return _FAILED
    return status
