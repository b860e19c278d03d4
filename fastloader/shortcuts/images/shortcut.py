"""Puts a pipeline where a job's images pass: by patches in a worker process, or by a stand-in."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchvision.datasets import folder

from fastloader.compat.checks import patched_method
from fastloader.datasets import encoded_images
from fastloader.pool.job import Job
from fastloader.readers import ImagePlanner
from fastloader.shortcuts.base import Plan, Shortcut, Witness
from fastloader.shortcuts.images import checks, known_datasets
from fastloader.shortcuts.images.native import Planner
from fastloader.shortcuts.images.pipeline import Pipeline
from fastloader.shortcuts.images.steps import MODULES, Catalogue
from fastloader.wrappers import unwrap

# A v2 Compose is a Module, whose hooks are run around `forward`.
_COMPOSES = {"torchvision.transforms": "__call__", "torchvision.transforms.v2": "forward"}

Method = Callable[..., Any]


@contextlib.contextmanager
def _replacing(kind: type, name: str, wrap: Callable[[Method], Method]) -> Iterator[None]:
    original = getattr(kind, name)
    setattr(kind, name, functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(kind, name, original)


def _composing(kind: Any, pipeline: Pipeline, witness: Witness, original: Method) -> Method:
    def compose(self: Any, *inputs: Any, **named: Any) -> Any:
        if type(self) is not kind or len(inputs) != 1 or named or not self.transforms:
            witness.gave_way("a Compose is a subclass, or is given more than one input")
            return original(self, *inputs, **named)
        return pipeline.apply_each(self.transforms, *inputs)

    return compose


def _fetching(pipeline: Pipeline, original: Method) -> Method:
    return lambda self, index: known_datasets.fetch(original, pipeline, self, index)


@dataclass
class ImagesPlan(Plan):
    name = "torchvision"
    in_processes: bool
    # A kept worker has not run the code whose work it does, so it would not know that a patch to
    # that matters. With other patches the plan is another, and so are the workers.
    patched: object = None

    @contextlib.contextmanager
    def patches(self, witness: Witness) -> Iterator[None]:
        pipeline = Pipeline(witness)
        with contextlib.ExitStack() as stack:
            for module, method in _COMPOSES.items():
                kind = getattr(sys.modules.get(module), "Compose", None)
                # Asked now, while it is still as its library wrote it.
                if kind and pipeline.catalogue.kind_of_class(kind):
                    wrap = functools.partial(_composing, kind, pipeline, witness)
                    stack.enter_context(_replacing(kind, method, wrap))
                elif kind:
                    witness.gave_way("a method of Compose has been replaced")
            for kind in known_datasets.BASES:
                if not patched_method(kind, "__getitem__"):
                    wrap = functools.partial(_fetching, pipeline)
                    stack.enter_context(_replacing(kind, "__getitem__", wrap))
            stack.enter_context(encoded_images.applying(pipeline.apply))
            yield

    def batch_maker(self, job: Job, witness: Witness, allocate: Method | None) -> None:
        if allocate and not self.in_processes:
            witness.gave_way("worker threads share the global generators")

    def stand_in(self, job: Job, witness: Witness) -> Any:
        kind = known_datasets.stand_in_class(job.dataset)
        return kind and kind(job.dataset, Pipeline(witness))


class ImagesShortcut(Shortcut):
    def __init__(self) -> None:
        self._planner = Planner()
        self._catalogue, self._modules = Catalogue(), list[bool]()
        self._patched: object = None

    def _patches(self) -> object:
        modules = [name in sys.modules for name in MODULES.values()]
        if modules != self._modules or self._catalogue.watch.has_changed():
            self._catalogue, self._modules = Catalogue(), modules
            watch = self._catalogue.watch
            self._patched = (
                self._catalogue.patched_classes(),
                checks.patch_obstacle(watch),
                checks.decoding_obstacle(watch),
                watch.patched(folder, *known_datasets.LOADERS),
            )
        return self._patched

    def recognise(self, job: Job, in_processes: bool) -> Plan | str | None:
        # Also with no transform in sight: it may be a global, or in a closure.
        if in_processes or known_datasets.stand_in_class(job.dataset):
            return ImagesPlan(in_processes, self._patches() if in_processes else None)
        held = (getattr(leaf, "__dict__", {}).values() for leaf in unwrap(job.dataset).leaves())
        if any(encoded_images.is_image_transform(value) for values in held for value in values):
            return "torchvision is patched only in worker processes"
        return None

    def image_planner(self, witness: Witness) -> ImagePlanner:
        self._planner.begin(witness)
        return self._planner
