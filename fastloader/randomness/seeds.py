"""Draws and derives the seeds of a pass, of its workers and of its batches."""

import random

import numpy as np
import torch

from fastloader.compat import cpython


def draw_seed(generator: torch.Generator | None) -> int:
    """Draws a seed as torch does for its workers, and for a shuffle."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def derive_seed(seed: int, salt: int) -> int:
    """Gives another seed in [0, 2**63), unrelated to those of other salts (SplitMix64's mixer)."""
    mixed = (seed + (salt + 1) * 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return (mixed ^ mixed >> 31) >> 1


def next_pass_seed(seed: int) -> int:
    return derive_seed(seed, -2)


def seed_worker(base_seed: int, worker: int) -> None:
    """Seeds the global generators as torch does in that worker."""
    random.seed(base_seed + worker)
    with cpython.without_tracebacks():  # torch formats one for each device, in a millisecond.
        torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def seed_batch(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    np.random.seed((seed >> 31) ^ (seed & 0x7FFFFFFF))  # These are not the 32 bits of torch.
