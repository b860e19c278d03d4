"""Decides how a job's images reach C++: on native threads, by patches in a worker, or inline."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchvision.datasets import folder

from fastloader.compat.checks import patched_method
from fastloader.compat.torchvision_internals import PRESET, PRESETS
from fastloader.contract.declined import Declined
from fastloader.contract.reader import NativeDataset
from fastloader.pool.job import Allocate, Job, Steps
from fastloader.readers.datasets import encoded_images
from fastloader.shortcuts.decision import Decision, Patching, Reporter, Where, replacing
from fastloader.shortcuts.images import checks, known_datasets, native, tensor_calls
from fastloader.shortcuts.images.pipeline import Pipeline, is_pillows
from fastloader.shortcuts.images.steps import MODULES, Catalogue
from fastloader.shortcuts.pillow.replacements import Replacements
from fastloader.survey.holdings import Survey, held_values

# A v2 Compose is a Module, whose hooks are run around `forward`.
_COMPOSES = {"torchvision.transforms": "__call__", "torchvision.transforms.v2": "forward"}

Method = Callable[..., Any]


def _replacing(kind: type, name: str, wrap: Callable[[Method], Method]) -> Any:
    original = getattr(kind, name)
    return replacing(kind, {name: functools.wraps(original)(wrap(original))})


def _composing(kind: Any, pipeline: Pipeline, reporter: Reporter, original: Method) -> Method:
    def compose(self: Any, *inputs: Any, **named: Any) -> Any:
        if type(self) is not kind or len(inputs) != 1 or named or not self.transforms:
            reporter.gave_way("a Compose is a subclass, or is given more than one input")
            return original(self, *inputs, **named)
        return pipeline.apply_each(self.transforms, *inputs)

    return compose


def _presetting(kind: Any, pipeline: Pipeline, original: Method) -> Method:
    def forward(self: Any, img: Any) -> Any:
        steps = type(self) is kind and is_pillows(img) and pipeline.catalogue.steps_of_preset(self)
        return pipeline.apply_each(steps, img) if steps else original(self, img)

    return forward


def _fetching(pipeline: Pipeline, original: Method) -> Method:
    return lambda self, index: known_datasets.fetch(original, pipeline, self, index)


class _Patching(Patching):
    @contextlib.contextmanager
    def patches(self, reporter: Reporter) -> Iterator[None]:
        pipeline = Pipeline(reporter)
        with contextlib.ExitStack() as stack:
            for module, method in _COMPOSES.items():
                kind = getattr(sys.modules.get(module), "Compose", None)
                # Asked now, while it is still as its library wrote it.
                if kind and pipeline.catalogue.kind_of_class(kind):
                    wrap = functools.partial(_composing, kind, pipeline, reporter)
                    stack.enter_context(_replacing(kind, method, wrap))
                elif kind:
                    reporter.gave_way("a method of Compose has been replaced")
            kind = getattr(sys.modules.get(PRESETS), PRESET, None)
            if kind and pipeline.catalogue.kind_of_class(kind):
                wrap = functools.partial(_presetting, kind, pipeline)
                stack.enter_context(_replacing(kind, "forward", wrap))
            for kind in known_datasets.BASES:
                if not patched_method(kind, "__getitem__"):
                    wrap = functools.partial(_fetching, pipeline)
                    stack.enter_context(_replacing(kind, "__getitem__", wrap))
            replacements = Replacements(reporter, checks.mode_obstacle)
            stack.enter_context(replacements.of(tensor_calls.rows()))
            stack.enter_context(encoded_images.applying(pipeline.apply))
            yield


class _Fetching(Decision):
    def steps(self, job: Job, reporter: Reporter, allocate: Allocate) -> Steps:
        fetch = functools.partial(known_datasets.fetch_unpatched, job.dataset, Pipeline(reporter))
        return Steps(fetch=fetch)


class _UsersPatches:
    """Tells which of the libraries' functions have been replaced. It looks again after a change."""

    def __init__(self) -> None:
        self._catalogue, self._modules = Catalogue(), list[bool]()
        self._found: object = None

    def now(self) -> object:
        modules = [name in sys.modules for name in MODULES.values()]
        if modules != self._modules or self._catalogue.watch.has_changed():
            self._catalogue, self._modules = Catalogue(), modules
            watch = self._catalogue.watch
            self._found = (
                self._catalogue.patched_classes(),
                checks.patch_obstacle(watch),
                checks.decoding_obstacle(watch),
                watch.patched(folder, *known_datasets.LOADERS),
            )
        return self._found


def _may_be_native(leaves: list[Any]) -> bool:
    others = [leaf for leaf in leaves if not known_datasets.base_of(leaf)]
    if not all(isinstance(leaf, NativeDataset) for leaf in others):
        return False
    return len(others) < len(leaves) or known_datasets.has_own_images(others)


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if where.lane == "process":  # Also with no transform in sight: it may be in a closure.
        not_native = ""
        if where.may_be_native and _may_be_native(survey.leaves):
            try:
                return Decision(source=native.source_of(job, where))
            except Declined as why:
                not_native = str(why)
        return _Patching(where.remembered(_UsersPatches).now(), not_native=not_native)
    if known_datasets.can_fetch(job.dataset):
        if where.lane == "thread":
            raise Declined("worker threads share the global generators")
        return _Fetching()
    held = (value for leaf in survey.leaves for value in held_values(leaf))
    if any(map(encoded_images.is_image_transform, held)):
        raise Declined("torchvision is patched only in worker processes")
    return None
