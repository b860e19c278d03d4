"""Patches torch inside a script under `fastloader run`, and prints the stats at exit."""

import atexit
import itertools
import json
import os
import sys
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from fastloader.compat import torch_internals
from fastloader.compat.frames import users_place
from fastloader.integrations.patching import patch, why_not_reached
from fastloader.loader import DataLoader
from fastloader.resume.order_state import sampler_chain
from fastloader.reuse.origin import is_local
from fastloader.stats.recorder import Recorder
from fastloader.stats.report import Stats

VARIABLE = "FASTLOADER_RUN"  # "text" or "json".
CACHE_VARIABLE = "FASTLOADER_RUN_CACHE"  # What --cache was given, if anything.
SCRIPT_VARIABLE = "FASTLOADER_RUN_SCRIPT"  # Its process id, which startup/sitecustomize.py sets.
_MAX_CALLERS = 60
_KEPT_FROM_ONE_LINE = 4
_NONE_USED = (
    "fastloader: no DataLoader of this process gave a batch. Loaders that are not built on "
    "torch's are not replaced.\n"
)


@dataclass(eq=False)
class _Sighting:
    """It keeps neither the loader nor its workers alive."""

    loader: "weakref.ref[DataLoader[Any]]"
    recorder: Recorder
    facts: dict[str, Any]  # What tells it from the others.
    last_stats: Stats | None = None  # As its loader went.

    def stats(self) -> Stats | None:
        loader = self.loader()
        return self.last_stats if loader is None else DataLoader.stats(loader)


_by_recorder: dict[Recorder, _Sighting] = {}
# By the line of the user's code that first used the loader, and the type of its dataset.
_sightings: defaultdict[tuple[str, str], list[_Sighting]] = defaultdict(list)
_numbers = itertools.count(1)
# It counts the passes that torch's iterator ran, by the loader's class, the place and the reason.
_missed: Counter[tuple[str, str, str]] = Counter()


def begin() -> None:
    patch(cache=os.environ.get(CACHE_VARIABLE) or None)
    iterate = DataLoader._get_iterator

    def note_and_iterate(loader: Any) -> Any:
        _note(loader)
        return iterate(loader)

    DataLoader._get_iterator = note_and_iterate  # type: ignore[method-assign, assignment]
    torch_internals.watch_iterators(_note_missed)
    atexit.register(_print_report, os.getpid())


def _keep_last_stats(loader: DataLoader[Any]) -> None:
    session = vars(loader).get("_session")
    sighting = session and _by_recorder.get(session.recorder)
    if sighting and sighting.loader() in (None, loader):
        sighting.last_stats = DataLoader.stats(loader)  # A subclass may have its own.


def _watch_for_the_end(kind: type[Any]) -> None:
    """Advice goes by the dataset, which is gone with the loader."""
    own = getattr(kind, "__del__", None)
    if getattr(own, "__module__", None) == __name__:
        return

    def end(loader: Any) -> None:
        if _by_recorder:  # Not once the report is out, when modules may be gone.
            _keep_last_stats(loader)
        if own:
            own(loader)

    kind.__del__ = end


def _place() -> str:
    caller = users_place(_is_users, _MAX_CALLERS)
    return f"{os.path.basename(caller[0])}:{caller[1]}" if caller else "?"


def _note_missed(loader: Any) -> None:
    kind = type(loader)
    _missed[f"{kind.__module__}.{kind.__qualname__}", _place(), why_not_reached(loader)] += 1


def _note(loader: DataLoader[Any]) -> None:
    """Notes a loader at iter(), since frameworks build loaders that they never use."""
    recorder = loader._session.recorder
    _watch_for_the_end(type(loader))
    if sighting := _by_recorder.get(recorder):
        sighting.loader = weakref.ref(loader)
        return
    place, dataset = _place(), type(loader.dataset).__name__
    seen = _sightings[place, dataset]
    facts = {
        "used_at": place,
        "dataset": dataset,
        "number": seen[-1].facts["number"] + 1 if seen else 1,
        "first_used": next(_numbers),
        "order": _order(loader),
        "samples": _length(loader.dataset),
        "batch_size": getattr(loader.batch_sampler, "batch_size", loader.batch_size),
    }
    seen.append(sighting := _Sighting(weakref.ref(loader), recorder, facts))
    _by_recorder[recorder] = sighting
    # A script may make a loader for every step. Of those that are gone, the latest will do.
    for gone in [each for each in seen if each.loader() is None][:-_KEPT_FROM_ONE_LINE]:
        seen.remove(gone)
        del _by_recorder[gone.recorder]


def _order(loader: DataLoader[Any]) -> str:
    if isinstance(loader.dataset, data.IterableDataset):
        return "a stream"
    sampler = sampler_chain(loader)[-1]
    if isinstance(sampler, data.DistributedSampler):
        return "shuffled" if sampler.shuffle else "in order"
    if isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler):
        return "shuffled"
    is_plain = isinstance(sampler, data.SequentialSampler)
    return "in order" if is_plain else f"ordered by {type(sampler).__name__}"


def _length(dataset: Any) -> int | None:
    """A stream is not asked: it may count by reading itself."""
    if isinstance(dataset, data.IterableDataset):
        return None
    try:
        return len(dataset)
    except Exception:
        return None


def _rank() -> int | None:
    ranks = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
    return next((int(rank) for rank in ranks if rank.isdigit()), None)


def _print_report(pid: int) -> None:
    main_pid, style = os.environ.get(SCRIPT_VARIABLE), os.environ.get(VARIABLE)
    loaders = [
        {**sighting.facts, "stats": stats}
        for sighting in list(_by_recorder.values())
        if (stats := sighting.stats()) and stats.batches
    ]
    _by_recorder.clear()
    missed = [
        {"loader": kind, "used_at": place, "reason": reason, "passes": count}
        for (kind, place, reason), count in _missed.items()
    ]
    if pid != os.getpid() or not (loaders or missed or main_pid == str(pid)):
        return
    # One write each, since the ranks share these streams.
    if style == "json":
        result = {"rank": _rank(), "loaders": loaders, "not_reached": missed}
        sys.stdout.write(json.dumps(result, default=Stats.as_dict) + "\n")
    else:
        sys.stdout.flush()
        texts = [*map(_describe, loaders), *map(_describe_missed, missed)]
        sys.stderr.write("".join(texts) or _NONE_USED)


def _speaker() -> str:
    return "fastloader" if _rank() is None else f"fastloader (rank {_rank()})"


def _describe_missed(it: dict[str, Any]) -> str:
    return f"\n{_speaker()}: not reached: {it['loader']}, used at {it['used_at']}: {it['reason']}\n"


def _describe(loader: dict[str, Any]) -> str:
    facts = [loader["dataset"], loader["order"]]
    facts += [f"{loader['samples']:,} samples"] if loader["samples"] is not None else []
    facts += [f"batches of {loader['batch_size']}"] if loader["batch_size"] else []
    heading = (
        f"{_speaker()}: loader {loader['first_used']} ({', '.join(facts)}), "
        f"first used at {loader['used_at']}"
    )
    return f"\n{heading}\n{loader['stats']}\n"


def _is_users(module_name: str) -> bool:
    is_ours = module_name.partition(".")[0] == "fastloader"
    return module_name == "__main__" or (is_local(module_name) and not is_ours)
