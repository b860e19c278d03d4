"""Stops accelerate from sharding a ChunkShuffleSampler a second time.

`Accelerator.prepare` gives each process every Nth batch of whatever sampler it finds. Of one that
already holds only its rank's share, all but 1/N of the data would be dropped without a word.
"""

import functools
import sys
from typing import Any


def is_running() -> bool:
    state: Any = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


def guard_prepare(sampler_type: type) -> bool:
    """Wrap accelerate's rebuild of a loader, for loaders with this sampler only."""
    module: Any = sys.modules.get("accelerate.accelerator")
    if module is None:
        return False
    prepare = module.prepare_data_loader
    if getattr(prepare, "_keeps_chunk_shards", False):
        return True

    @functools.wraps(prepare)
    def prepare_once(dataloader: Any, *args: Any, **options: Any) -> Any:
        # With batch_size=None a BatchSampler may stand in the sampler's place.
        batches: Any = getattr(dataloader, "batch_sampler", None)
        if batches is None:
            batches = getattr(dataloader, "sampler", None)
        sampler = getattr(batches, "sampler", batches)
        if not isinstance(sampler, sampler_type) or not _shards_itself(sampler, options):
            return prepare(dataloader, *args, **options)
        processes = options.get("num_processes", 1)
        options.update(num_processes=1, process_index=0, torch_device_mesh=None)
        if batches is not sampler:
            batches.num_processes = processes  # Where total_batch_size looks for it.
        return prepare(dataloader, *args, **options)

    prepare_once._keeps_chunk_shards = True  # type: ignore[attr-defined]
    module.prepare_data_loader = prepare_once
    return True


def _shards_itself(sampler: Any, options: dict[str, Any]) -> bool:
    splits = options.get("split_batches") or options.get("dispatch_batches")
    if sampler._num_replicas is None and (splits or options.get("torch_device_mesh")):
        # Only accelerate knows which processes must see the same batch, so it gets every sample.
        sampler._num_replicas, sampler._rank = 1, 0
    if splits and sampler.num_replicas > 1:
        raise ValueError(
            "With split_batches or dispatch_batches, accelerate divides each batch itself, but "
            f"this ChunkShuffleSampler has num_replicas={sampler.num_replicas}. Leave that unset."
        )
    return bool(sampler.num_replicas > 1)
