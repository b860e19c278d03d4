"""The `fastloader` command.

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

from fastloader.cli.arguments import respelled, suggestion

_COMMANDS = {
    "demo": "compare with torch's loader on generated data",
    "run": "run an unchanged script with this loader in place of torch's, and print its stats",
    "inspect": "show how a file's arrays are stored, and how to load them well",
    "bench": "time your own data under torch's loader and this one",
    "check": "test which fast paths work on this machine, and say why the others do not",
}
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _parsed(words: list[str], chosen: str | None) -> argparse.Namespace:
    parser = _Parser(prog="fastloader", description="A faster torch DataLoader.")
    parser.add_argument("--version", action="version", version=f"fastloader {version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    if chosen in ("help", "version"):
        words = [*words[1:], f"--{chosen}"]
        return _parsed(words, next((word for word in words if word in _COMMANDS), None))
    if chosen is None:
        return parser.parse_args(words)
    if chosen not in _COMMANDS:
        hint = suggestion(chosen, _COMMANDS) or f". There are: {', '.join(_COMMANDS)}"
        parser.error(f"invalid choice: there is no command {chosen!r}{hint}")
    command = commands.choices[chosen]
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    # Only this one is imported: some need large libraries.
    module = importlib.import_module(f"{__name__}.{chosen}")
    module.add_arguments(command)
    command.set_defaults(run=module.run)
    words = words.copy()
    words.remove(chosen)
    if chosen == "run":  # What follows the script's name is the script's.
        return command.parse_args(words)
    options = [name for name in command._option_string_actions if name.startswith("--")]
    args, unknown = command.parse_known_intermixed_args(_tidied(words, options))
    if unknown:
        hint = suggestion(unknown[0], options)
        command.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return args


def _tidied(words: list[str], options: list[str]) -> list[str]:
    end = words.index("--") if "--" in words else len(words)
    tidy: list[str] = []
    for word in words[:end]:
        if tidy and tidy[-1] in options and re.match(r"-\d", word):  # As in --shape -1,28.
            tidy[-1] += f"={word}"
        else:
            tidy.append(respelled(word, options))
    return tidy + words[end:]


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
    """Run one command, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    try:
        args = _parsed(arguments, chosen)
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
