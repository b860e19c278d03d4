"""Tells which fast paths work on this machine, and why the others do not."""

import argparse
import importlib.metadata
import json
import platform
import queue
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch

from fastloader import cli
from fastloader.cli import probes
from fastloader.cli.output import Progress, print_json, table
from fastloader.cli.probes import FAILED, Finding
from fastloader.readers.storage.sizes import format_size
from fastloader.system import resources

_LIBRARIES = (
    "torch numpy h5py torchvision pillow timm zarr xarray hdf5plugin fsspec lightning "
    "pytorch-lightning keras accelerate transformers"
)
_ENDING_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="NAME", nargs="*", help=f"only these, of: {', '.join(probes.PROBES)}"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each (default: 120)"
    )


def run(args: argparse.Namespace) -> int:
    if unknown := [name for name in args.names if name not in probes.PROBES]:
        known = ", ".join(probes.PROBES)
        raise ValueError(f"There is no check {unknown[0]!r}. There are: {known}.")
    if not 0 < args.timeout < 1e6:
        raise ValueError(f"--timeout must be a positive number of seconds, but is {args.timeout}.")
    names = [*dict.fromkeys(args.names or probes.PROBES)]
    findings: list[Finding] = []
    with Progress(len(names)) as progress, tempfile.TemporaryDirectory() as folder:
        while len(findings) < len(names):
            findings += _in_a_child(names[len(findings) :], Path(folder), args.timeout, progress)
    machine, versions = _machine(), _versions()
    if args.json:
        checks = [finding._asdict() for finding in findings]
        print_json({"machine": machine, "versions": versions, "checks": checks})
    else:
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        print(machine, listed, "", table(["check", "result", ""], findings, 3), sep="\n")
    return int(any(finding.result == FAILED for finding in findings))


def _in_a_child(
    names: list[str], folder: Path, timeout_s: float, progress: Progress
) -> Iterator[Finding]:
    """Ends after a probe that crashes or hangs. That is a finding too, and loses no other."""
    serve = f"from {probes.__name__} import serve; serve()"
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [sys.executable, "-c", serve, str(folder), *names],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        threading.Thread(target=_relay, args=(child.stdout, lines), daemon=True).start()
        try:
            for name in names:
                progress.step(name)
                try:
                    line = lines.get(timeout=timeout_s)
                except queue.Empty:
                    yield Finding(name, FAILED, f"it did not finish in {timeout_s:g} s")
                    return
                if not line:
                    ending = f"it ended with status {child.wait()}"
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip().splitlines()[-1:]
                    yield Finding(name, FAILED, ": ".join([ending, *said]))
                    return
                yield Finding(*json.loads(line))
            with suppress(subprocess.TimeoutExpired):
                child.wait(_ENDING_S)
        finally:
            child.kill()
            child.wait()


def _relay(output: IO[str], lines: "queue.SimpleQueue[str]") -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put("")


def _machine() -> str:
    memory = format_size(resources.memory_limit_bytes())
    cpus = f"{resources.usual_cpus()} CPUs ({torch.backends.cpu.get_cpu_capability()})"
    return f"{platform.platform()}, {cpus}, {memory}, Python {platform.python_version()}"


def _versions() -> dict[str, str]:
    """Lists the installed libraries without importing them."""
    versions = {"fastloader": cli.version()}
    for name in _LIBRARIES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = version = importlib.metadata.version(name)
            if (oldest := _oldest(name)) and _release(version) < _release(oldest):
                versions[name] += f" (too old: fastloader needs {oldest})"
    return versions


def _oldest(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("fastloader") or ():
            if match := re.match(rf"{name}>=([\d.]+)", requirement):
                return match[1]
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
