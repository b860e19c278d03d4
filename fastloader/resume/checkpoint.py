"""Writes a loader's position as a `state_dict`. docs/resume.md describes the format."""

import base64
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

from fastloader.compat import torch_internals
from fastloader.randomness.generators import capture_globals
from fastloader.resume import order_state
from fastloader.resume.order_state import SAMPLER_STATE, OrderSources, length_of, without
from fastloader.resume.progress import Progress
from fastloader.resume.streams import is_stateful

FORMAT, VERSIONS = "fastloader", (1, 2)
_KEYS_OF_VERSION_2 = {"drawn", "replays"}
State = dict[str, Any]


def plain(value: Any) -> Any:
    """Turns NumPy's types into ones that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        data = base64.b64encode(value.tobytes()).decode()
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"__numpy__": value.dtype.str, "shape": shape, "data": data}
    return _map_containers(value, plain)


def rich(value: Any) -> Any:
    if type(value) is dict and "__numpy__" in value:
        flat = np.frombuffer(base64.b64decode(value["data"]), value["__numpy__"])
        return flat[0] if value["shape"] is None else flat.reshape(value["shape"]).copy()
    return _map_containers(value, rich)


def _map_containers(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: change(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        is_flat = {int, float, str}.issuperset(map(type, value))
        return type(value)(value if is_flat else map(change, value))
    return value


def checksum(indices: Any) -> int | None:
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.dtype.kind not in "iuU":
        return None
    return zlib.crc32(array.astype("<i8").tobytes() if array.dtype.kind != "U" else array.tobytes())


def rank_and_world(loader: DataLoader) -> tuple[int, int]:
    """Goes by the sampler if that shards, since several ranks may share a shard."""
    for sampler in order_state.sampler_chain(loader):
        rank, world = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
        if type(rank) is int and type(world) is int:
            return rank, world
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def shape_of(loader: DataLoader) -> State:
    """Gives all that must be the same for a position to mean the same."""
    shape: State = {"dataset length": length_of(loader.dataset)}
    shape["sampler"] = type(loader.sampler).__name__
    if order_state.self_resuming_sampler(loader) is None:
        shape["batch_size"], shape["drop_last"] = loader.batch_size, loader.drop_last
        shape["number of ranks"] = rank_and_world(loader)[1]
        shape["number of batches"] = length_of(torch_internals.index_sampler(loader))
    return shape


def inline_stream(loader: DataLoader) -> Any:
    """Returns the dataset, if it is a stream whose state outlasts a pass in this process."""
    is_inline = isinstance(loader.dataset, IterableDataset) and not loader.num_workers
    return loader.dataset if is_inline and is_stateful(loader.dataset) else None


def save(
    loader: DataLoader, progress: Progress | None, with_next_pass: bool = False, exact: bool = True
) -> State:
    """Gives the position that `progress` has reached, as plain data.

    Args:
        with_next_pass: Add to an unfinished pass what is needed if it is never finished.
        exact: Take a stream's state now, even if it is costly.
    """
    state: State = {"format": FORMAT, "version": 1, "shape": shape_of(loader)}
    state["rank"], state["seed"] = rank_and_world(loader)[0], torch.initial_seed()
    if progress and not progress.finished:
        progress = progress.copy(exact)
        state["in_pass"] = _in_pass(loader, progress, state["shape"])
    if with_next_pass or "in_pass" not in state:
        state["next_pass"] = _next_pass(loader, progress)
    state = plain(state)
    if progress and (at := state.get("in_pass")):
        if isinstance(loader.dataset, IterableDataset):
            at.update(_streams(progress))
        if at.keys() & _KEYS_OF_VERSION_2:
            state["version"] = 2
    return state


def _next_pass(loader: DataLoader, progress: Progress | None) -> State:
    sources = OrderSources(loader)
    drawn_from = {*progress.before_iter, *(progress.before_first or ())} if progress else set()
    return {
        "dice": sources.capture(with_global=False),
        "global": capture_globals(sources.known_globals | drawn_from),
        "dataset": order_state.state_of(inline_stream(loader)),
        # Persistent workers draw no seed for later passes, so the resumed loader must not.
        "last_seed": progress.pass_seed if progress and loader.persistent_workers else None,
    }


def _in_pass(loader: DataLoader, progress: Progress, shape: State) -> State:
    at: State = {
        "received": progress.received,
        "also_received": sorted(progress.also_received),
        "base_seed": progress.base_seed,
        "pass_seed": progress.pass_seed,
        "before_iter": progress.before_iter,
        "before_first": progress.before_first,
        "checksum": checksum(progress.last_indices) if progress.received else None,
        "sampler": progress.sampler_state,
        "now": None,
    }
    reached, has_run_out = progress.received, False
    if backlog := progress.backlog:
        at["sampler"] = backlog.state()
        if at["sampler"] is not None:
            at["drawn"], reached = backlog.since(reached), backlog.end
            has_run_out = backlog.is_complete
    if (sampler := order_state.self_resuming_sampler(loader)) is not None:
        samples = (progress.received - progress.origin) * (loader.batch_size or 1)
        at["sampler"] = sampler._state_in(progress.running, samples)
        at["batching"] = [loader.batch_size, rank_and_world(loader)[1]]
    elif at["sampler"] is not None:
        if has_run_out or reached in (progress.drawn, shape["number of batches"]):
            # The sampler may have moved on to its next pass, so its state cannot say "no more".
            at["now"], at["before_iter"], at["before_first"] = (
                OrderSources(loader).capture(False),
                {},
                {},
            )
        at["before_iter"] = without(at["before_iter"], [SAMPLER_STATE])
    if at["before_first"] is None:
        at["now"] = OrderSources(loader).capture(with_global=False)
    elif at["sampler"] is not None or SAMPLER_STATE in at["before_iter"]:
        at["before_first"] = without(at["before_first"], [SAMPLER_STATE])
    return at


def _streams(progress: Progress) -> State:
    at: State = {"workers": progress.workers, "next_worker": progress.next_worker, "streams": []}
    for worker, stream in sorted(progress.streams.items()):
        pickled, batches = stream.saved or (None, stream.batches)
        since = batches if stream.saved else 0  # From where a resumed pass would read again.
        if batches == stream.batches:
            state = pickled and plain(pickle.loads(pickled))
        else:
            at.setdefault("replays", []).append([worker, stream.batches - batches])
            # accelerate asks after every batch, and this state will stand for many.
            if pickled and progress.converted.get(worker, [None])[0] is not pickled:
                progress.converted[worker] = pickled, plain(pickle.loads(pickled))
            state = pickled and progress.converted[worker][1]
        if marks := [list(it) for it in progress.marks.get(worker, ()) if it[0] > since]:
            at.setdefault("marks", []).append([worker, marks])
        at["streams"].append([worker, stream.batches, stream.ended, state])
    return at
