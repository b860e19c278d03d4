"""Notices two workers that do the same thing, which torch lets pass in silence.

The first two workers each report a fingerprint of their first batches. Only fingerprints that are
equal, and that change from batch to batch, count: a correct program has no reason to give those.
"""

import hashlib
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastloader import _core
from fastloader.randomness.generators import GENERATOR_TYPES, get_state
from fastloader.survey.holdings import Survey

WATCHED_WORKERS = 2
_STREAM_BATCHES, _GENERATOR_BATCHES = 4, 2
_STREAM = "the stream"

_SAME_STREAM = (
    "Each worker of this DataLoader yields the same stream, so every sample comes once for each "
    "worker{auto}. In {name}.__iter__, use torch.utils.data.get_worker_info() to give each worker "
    "its own share, or pass num_workers=1."
)
_SAME_NUMBERS = (
    "Each worker of this DataLoader has a copy of the generator {name} in the same state, so all "
    "draw the same random numbers. Draw from the global generators of torch, NumPy or random, or "
    "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed."
)


class Fingerprints(NamedTuple):
    """A worker's note."""

    pass_seed: int
    dataset_name: str
    after_each_batch: dict[str, list[bytes]]  # By what was watched.

    def deliver(self, recorder: Any) -> None:
        recorder.repetition.add(self)


class RepetitionCheck:
    """In the consumer. It looks at no more than the first few passes of a loader."""

    def __init__(self) -> None:
        self._passes_left = 3
        self._first: Fingerprints | None = None
        self.warning: tuple[str, str] | None = None  # Its wording, and the name to put in it.

    def watches_next_pass(self, workers: int) -> bool:
        if workers < WATCHED_WORKERS or self._passes_left <= 0:
            return False
        self._passes_left -= 1
        return True

    def add(self, second: Fingerprints) -> None:
        first, self._first = self._first, second
        if first is None or first.pass_seed != second.pass_seed:
            return
        self._passes_left = 0
        for name, prints in first.after_each_batch.items():
            if prints == second.after_each_batch.get(name) and len(set(prints)) > 1:
                is_stream = name == _STREAM
                self.warning = (
                    (_SAME_STREAM, first.dataset_name) if is_stream else (_SAME_NUMBERS, name)
                )
                return

    def take_warning(self, is_auto: bool) -> str:
        assert self.warning is not None
        (wording, name), self.warning = self.warning, None
        auto = ', and with num_workers="auto" their number depends on the machine'
        return wording.format(name=name, auto=auto if is_auto else "")


class Watch:
    """In a worker process."""

    def __init__(self, dataset: Any, is_stream: bool, pass_seed: int) -> None:
        self._dataset, self._is_stream = dataset, is_stream
        self._generators: dict[str, Any] | None = None
        self._batches_left = _STREAM_BATCHES if is_stream else _GENERATOR_BATCHES
        self.fingerprints = Fingerprints(pass_seed, type(dataset).__name__, {})

    def add_batch(self, body: bytes, slots: Sequence[_core.Lease]) -> bool:
        """Given its message. Returns whether the fingerprints are complete."""
        # A stream's workers may share a seed on purpose, to agree on how they divide it.
        if self._is_stream:
            digests = [_core.digest_at(slot.address, slot.size_bytes, 1) for slot in slots]
            self._add(_STREAM, body + repr(digests).encode())
        else:
            self._add_generators()
        self._batches_left -= 1
        return not self._batches_left

    def _add_generators(self) -> None:
        if self._generators is None:
            self._generators = {
                found.path: found.value
                for found in Survey(self._dataset).held(*GENERATOR_TYPES)
                if type(found.value) in GENERATOR_TYPES
            }
        for name, generator in self._generators.items():
            self._add(name, pickle.dumps(get_state(generator)))

    def _add(self, name: str, content: bytes) -> None:
        digest = hashlib.blake2b(content, digest_size=16).digest()
        self.fingerprints.after_each_batch.setdefault(name, []).append(digest)
