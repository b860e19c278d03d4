"""Chooses the shortcuts for a job, and applies them where its batches are made.

- Recognised: by exact type. A subclass or a patched method means none for that step.
- Checked: on fixed cases and on the user's first samples. A difference switches it off.
- Contained: a library is patched only in a worker process, during a pass, and never imported here.
- Visible: every outcome ends in `stats().shortcuts`.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fastloader.pool.job import BatchMaker, Job, Likeness
from fastloader.readers import ImagePlanner
from fastloader.shortcuts.base import USED, Outcome, Plan, Shortcut, Witness, switched_off
from fastloader.stats.recorder import Recorder

_IMAGES = "torchvision"
# By name: the library that the program must have imported, and the module and class here.
_SHORTCUTS = {
    "TensorDataset": ("torch", "tensor_dataset", "TensorDatasetShortcut"),
    "h5py": ("h5py", "h5py_reads", "H5pyShortcut"),
    "zarr": ("zarr", "zarr_reads", "ZarrShortcut"),
    _IMAGES: ("torchvision", "images.shortcut", "ImagesShortcut"),
}


@dataclass
class Chosen:
    """What travels with a job."""

    plans: list[Plan]

    @property
    def reads_arrays(self) -> bool:
        return any(plan.counters is not None for plan in self.plans)

    @contextlib.contextmanager
    def patches(self, tell: Callable[[Outcome], None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for plan in self.plans:
                stack.enter_context(plan.patches(Witness(plan.name, tell)))
            yield

    def batch_maker(
        self, job: Job, tell: Callable[[Outcome], None], allocate: Callable[..., Any] | None
    ) -> BatchMaker | None:
        makers = (plan.batch_maker(job, Witness(plan.name, tell), allocate) for plan in self.plans)
        return next(filter(None, makers), None)

    def stand_in(self, job: Job, tell: Callable[[Outcome], None]) -> Any:
        found = (plan.stand_in(job, Witness(plan.name, tell)) for plan in self.plans)
        return next((each for each in found if each is not None), job.dataset)


@dataclass
class _Unavailable(Shortcut):
    reason: str

    def recognise(self, job: Job, in_processes: bool) -> str:
        return self.reason


class Recogniser:
    """One loader's."""

    def __init__(self) -> None:
        self._shortcuts: dict[str, Shortcut] = {}
        self._promised: tuple[object, Chosen | None] | None = None

    def recognise(
        self, job: Job, recorder: Recorder, is_wanted: bool, in_processes: bool, is_promised: bool
    ) -> Chosen | None:
        """At each iter(). Under the user's promise, what was found once is not looked for again."""
        refusal = _refusal(is_wanted)
        if refusal:
            recorder.shortcuts = dict.fromkeys(_SHORTCUTS, f"not used: {refusal}")
            return None
        key = is_promised and (Likeness(job), in_processes, len(switched_off))
        if key and self._promised and self._promised[0] == key:
            return self._promised[1]
        plans = []
        for name in _SHORTCUTS:
            shortcut = self._shortcut(name)
            try:
                plan = shortcut and shortcut.recognise(job, in_processes)
            except OSError as error:  # No room for its shared memory, say.
                plan = f"it cannot be set up here ({error})"
            if isinstance(plan, str) or (plan and name in switched_off):
                recorder.shortcuts.pop(name, None)
                Outcome(name, switched_off.get(name) or str(plan)).deliver(recorder)
            elif plan:
                plans.append(plan)
                if plan.counters is not None:
                    recorder.shortcut_reads.add(plan.counters)
        chosen = Chosen(plans) if plans else None
        self._promised = (key, chosen) if key else None
        return chosen

    def image_planner(self, recorder: Recorder, is_wanted: bool) -> ImagePlanner | str:
        """At each iter(), for the native lane. Or why there is none."""
        if refusal := _refusal(is_wanted) or switched_off.get(_IMAGES):
            return f"the shortcut for torchvision is not used: {refusal}"
        if (shortcut := self._shortcut(_IMAGES)) is None:
            return ""
        return shortcut.image_planner(Witness(_IMAGES, lambda note: note.deliver(recorder)))

    @staticmethod
    def note_native_images(recorder: Recorder) -> None:
        recorder.shortcuts[_IMAGES] = USED

    def _shortcut(self, name: str) -> Shortcut | None:
        library, module, kind = _SHORTCUTS[name]
        if name not in self._shortcuts and library in sys.modules:
            try:
                found = importlib.import_module(f"fastloader.shortcuts.{module}")
                self._shortcuts[name] = getattr(found, kind)()
            except (ImportError, AttributeError) as error:  # A stub, or a version far from ours.
                self._shortcuts[name] = _Unavailable(f"{library} is not as expected ({error})")
        return self._shortcuts.get(name)


def _refusal(is_wanted: bool) -> str | None:
    if not is_wanted:
        return "shortcuts=False"
    return "FASTLOADER_SHORTCUTS=0" if os.environ.get("FASTLOADER_SHORTCUTS") == "0" else None
