"""Says when `cache=` would help, how large it must be, and what it would gain."""

import contextlib
import math

from torch.utils.data import RandomSampler, WeightedRandomSampler

from fastloader.advice.evidence import Evidence
from fastloader.epoch.arguments import options_of
from fastloader.epoch.lanes import repeats_batches
from fastloader.randomness.generators import GENERATOR_TYPES
from fastloader.readers.storage.sizes import format_size, size_argument
from fastloader.shortcuts.decision import name_of
from fastloader.stats.remedy import Remedy
from fastloader.survey.holdings import types_in
from fastloader.system import resources

_PROMISE = "If its files do not change during the run"
_HEADROOM = 1.1
_HALF = 'cache="50%"'
# Roughly what a hit takes, from the jobs of benchmarks/test_cache.py.
_HIT_S, _HIT_BYTES_PER_S = 40e-6, 1.5e9
_MOST_STATED_GAIN = 4  # Beyond this, what is left is too small a part to be estimated well.
_LEAST_AGREEMENT = 0.6  # Between the two ways to estimate a gain.


def _remedy(evidence: Evidence, finding: str, need_bytes: float, saved_s: float) -> Remedy:
    """`need_bytes` is for this rank's samples, and `saved_s` is the workers' time."""
    need_bytes *= resources.local_ranks()
    room_bytes = resources.free_memory_bytes() // 2
    finding = f"{finding}, and would take {format_size(need_bytes)}."
    size = size_argument(math.ceil(min(need_bytes * _HEADROOM, room_bytes)))
    saved_s *= min(1.0, room_bytes / max(1, need_bytes))
    gain, totals = evidence.gain_by_saving_work(saved_s), evidence.totals
    # Where a few slow samples hold up the rest, the wait shrinks by as great a share as the work.
    left_share = 1 - totals.wait_fraction * saved_s / (totals.work_s or math.inf)
    is_rough = gain > _MOST_STATED_GAIN or left_share * gain < _LEAST_AGREEMENT
    return Remedy(finding, f'cache="{size}"', "argument", gain, False, _PROMISE, is_rough)


def _batches_in_a_pass(evidence: Evidence) -> float:
    with contextlib.suppress(Exception):  # Passes may have been cut short.
        if not evidence.is_stream:
            return len(evidence.loader)
    return evidence.totals.batches / evidence.totals.passes


def _whole_samples(evidence: Evidence) -> Remedy | None:
    totals, batch_bytes, survey = evidence.totals, evidence.recorder.batch_bytes, evidence.survey
    is_by_the_batch = any(hasattr(type(leaf), "__getitems__") for leaf in survey.leaves)
    if batch_bytes <= 0 or (is_by_the_batch and not repeats_batches(evidence.loader)):
        return None
    # These set themselves up when they are first read, which each worker would see as a change.
    changing = types_in("zarr", "Array", "Group") + types_in("xarray", "Dataset", "DataArray")
    if survey.held(*GENERATOR_TYPES, *(changing if evidence.workers else ())):
        return None
    hit_s = _HIT_S * (evidence.loader.batch_size or 1) + batch_bytes / _HIT_BYTES_PER_S
    finding = "The dataset was seen to draw no random number, so its samples could be kept"
    need_bytes = batch_bytes * _batches_in_a_pass(evidence)
    return _remedy(evidence, finding, need_bytes, totals.fetch_s - hit_s * totals.batches)


def _decoded_images(evidence: Evidence) -> Remedy | None:
    totals = evidence.totals
    if not totals.fixed_bytes or evidence.recorder.lane == "thread":
        return None
    share = min(1.0, totals.fixed_s / totals.work_s)
    finding = (
        f"Decoding the same JPEGs in each epoch is {share:.0%} of the loading. They could be kept"
    )
    need_bytes = totals.fixed_bytes / totals.batches * _batches_in_a_pass(evidence)
    return _remedy(
        evidence, finding, need_bytes, totals.fixed_s - totals.fixed_bytes / 2 / _HIT_BYTES_PER_S
    )


def _monais_first_steps(evidence: Evidence) -> Remedy | None:
    composes = evidence.survey.held(*types_in("monai.transforms", "Compose"))
    is_cached = evidence.survey.held(*types_in("monai.data", "CacheDataset", "PersistentDataset"))
    if not composes or is_cached or evidence.recorder.lane != "process":
        return None
    from fastloader.shortcuts.keeping.beginnings import fixed_count

    if not (count := fixed_count(steps := composes[0].value.transforms)):
        return None
    finding = (
        f"MONAI's steps up to {name_of(steps[count - 1])} are the same in every epoch. Once they "
        "are kept, stats() tells how much room they need."
    )
    gain = evidence.gain_by_saving_work(evidence.totals.fetch_s / 2)
    return Remedy(finding, _HALF, "argument", gain, False, _PROMISE, is_rough=True)


def _more_room(evidence: Evidence) -> Remedy | None:
    totals = evidence.totals
    if not (refused_bytes := totals.reads["bytes_refused"]):
        return None
    kept_bytes = evidence.kept_bytes
    lacking_bytes = refused_bytes / totals.batches * _batches_in_a_pass(evidence)
    need_bytes = kept_bytes + lacking_bytes * resources.local_ranks()
    hits, misses = totals.reads["cache_hits"], totals.reads["cache_misses"]
    finding = (
        f"The cache is full, and has {hits / (hits + misses):.0%} of what is asked for. All of it "
        f"would take {format_size(need_bytes)}."
    )
    gain = evidence.gain_by_saving_work(totals.fetch_s * misses / (hits + misses))
    size = size_argument(math.ceil(need_bytes * _HEADROOM))
    if need_bytes * _HEADROOM - kept_bytes < resources.free_memory_bytes() // 2:
        return Remedy(finding, f'cache="{size}"', "argument", gain, is_rough=True)
    line = f'cache=fastloader.Cache("50%", directory=FOLDER, disk="{size}")'
    return Remedy(finding, line, "argument", gain, False, "If a local disk is fast", is_rough=True)


def _draws_a_small_part(evidence: Evidence) -> bool:
    """The next pass would then have other samples, and hit few."""
    sampler = evidence.loader.sampler
    if isinstance(sampler, WeightedRandomSampler):
        return 2 * sampler.num_samples < len(sampler.weights)
    return isinstance(sampler, RandomSampler) and 2 * sampler.num_samples < len(sampler.data_source)


def keeping(evidence: Evidence) -> Remedy | None:
    if not evidence.is_of_later_passes:
        return None
    if options_of(evidence.loader).cache is not None:
        return _more_room(evidence)
    if _draws_a_small_part(evidence):
        return None
    return _whole_samples(evidence) or _decoded_images(evidence) or _monais_first_steps(evidence)
