"""Inside a script under `fastloader run`: patches torch, and prints each loader's stats at exit."""

import atexit
import json
import os
import sys
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from fastloader.compat.frames import users_place
from fastloader.loader import DataLoader
from fastloader.patching import patch
from fastloader.reuse.origin import is_local
from fastloader.stats.recorder import Recorder
from fastloader.stats.report import Stats, report

VARIABLE = "FASTLOADER_RUN"  # "text" or "json".
SCRIPT_VARIABLE = "FASTLOADER_RUN_SCRIPT"  # Its process id, which startup/sitecustomize.py sets.
_MAX_CALLERS = 60
_KEPT_FROM_ONE_LINE = 4
_NONE_USED = (
    "fastloader: no DataLoader of this process gave a batch. Those with an iterator of their own, "
    "such as torchdata's, are not replaced.\n"
)


@dataclass(eq=False)
class _Sighting:
    """It keeps neither the loader nor its workers alive."""

    loader: "weakref.ref[DataLoader[Any]]"
    recorder: Recorder
    number: int

    def stats(self) -> Stats:
        loader = self.loader()
        return report(self.recorder, 0, None) if loader is None else loader.stats()


_by_recorder: dict[Recorder, _Sighting] = {}
# By the line of the user's code that first used the loader, and the type of its dataset.
_sightings: defaultdict[tuple[str, str], list[_Sighting]] = defaultdict(list)


def begin() -> None:
    patch()
    iterate = DataLoader._get_iterator

    def note_and_iterate(loader: Any) -> Any:
        _note(loader)
        return iterate(loader)

    DataLoader._get_iterator = note_and_iterate  # type: ignore[method-assign, assignment]
    atexit.register(_print_report, os.getpid())


def _note(loader: DataLoader[Any]) -> None:
    """At iter() and not when it is built, since frameworks build loaders that they never use."""
    recorder = loader._session.recorder
    if sighting := _by_recorder.get(recorder):
        sighting.loader = weakref.ref(loader)
        return
    caller = users_place(_is_users, _MAX_CALLERS)
    place = f"{os.path.basename(caller[0])}:{caller[1]}" if caller else "?"
    seen = _sightings[place, type(loader.dataset).__name__]
    sighting = _Sighting(weakref.ref(loader), recorder, seen[-1].number + 1 if seen else 1)
    seen.append(sighting)
    _by_recorder[recorder] = sighting
    # A script may make a loader for every step. Of those that are gone, the latest will do.
    for gone in [each for each in seen if each.loader() is None][:-_KEPT_FROM_ONE_LINE]:
        seen.remove(gone)
        del _by_recorder[gone.recorder]


def _rank() -> int | None:
    ranks = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
    return next((int(rank) for rank in ranks if rank.isdigit()), None)


def _print_report(pid: int) -> None:
    main_pid, style = os.environ.get(SCRIPT_VARIABLE), os.environ.get(VARIABLE)
    loaders = [
        {"used_at": place, "dataset": dataset, "number": sighting.number, "stats": stats}
        for (place, dataset), seen in _sightings.items()
        for sighting in seen
        if (stats := sighting.stats()).batches
    ]
    if pid != os.getpid() or not (loaders or main_pid == str(pid)):
        return
    # One write each, since the ranks share these streams.
    if style == "json":
        result = {"rank": _rank(), "loaders": loaders}
        sys.stdout.write(json.dumps(result, default=Stats.as_dict) + "\n")
    else:
        sys.stdout.flush()
        sys.stderr.write("".join(map(_describe, loaders)) or _NONE_USED)


def _describe(loader: dict[str, Any]) -> str:
    rank = "" if _rank() is None else f" (rank {_rank()})"
    which = "the loader" if loader["number"] == 1 else f"loader {loader['number']}"
    heading = f"fastloader{rank}: {which} of {loader['dataset']} first used at {loader['used_at']}"
    return f"\n{heading}\n{loader['stats']}\n"


def _is_users(module_name: str) -> bool:
    is_ours = module_name.partition(".")[0] == "fastloader"
    return module_name == "__main__" or (is_local(module_name) and not is_ours)
