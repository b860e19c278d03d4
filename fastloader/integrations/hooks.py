"""Lets Lightning, Keras and accelerate reach a loader, through one object.

A framework's module is entered only in a program that has imported that framework.
"""

import sys
from collections.abc import Callable
from typing import Any

from fastloader.compat import accelerate_internals, keras_internals, lightning_internals
from fastloader.epoch.arguments import Loader
from fastloader.epoch.hooks import Hooks
from fastloader.epoch.session import Session
from fastloader.integrations import lightning_fit, patching
from fastloader.resume.checkpoint import State


def _calling_fit() -> lightning_internals.Fit | None:
    return lightning_internals.calling_fit() if _has_lightning() else None


def _has_lightning() -> bool:
    return any(map(sys.modules.__contains__, lightning_internals.PACKAGES))


class FrameworkHooks(Hooks):
    def note_loader(self) -> None:
        patching.follow_accelerate()

    def start_pass(self, loader: Loader[Any], session: Session, start: Callable[[], Any]) -> Any:
        return lightning_fit.start_pass(loader, session, start) if _has_lightning() else start()

    def most_unused(self) -> int:
        return lightning_fit.MAX_UNUSED if _calling_fit() else 0

    def may_go_unread(self) -> bool:
        return "keras" in sys.modules and keras_internals.is_making_spare_iterator()

    def save(self, loader: Loader[Any], session: Session) -> State:
        if "accelerate" in sys.modules and accelerate_internals.is_calling():
            # It asks after every batch, whether or not anybody wants the state.
            state = session.bookmark.save(loader, exact=False)
            return accelerate_internals.with_keys_it_adjusts(state)
        if fit := _calling_fit():
            return lightning_fit.save(fit, loader, session.bookmark)
        return super().save(loader, session)

    def load(self, loader: Loader[Any], session: Session, state: State) -> None:
        if fit := _calling_fit():
            lightning_fit.load(fit, loader, session.bookmark, state)
        else:
            super().load(loader, session, state)
