"""Says where a framework may step into a loader's work. `integrations/hooks.py` does so."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from fastloader.epoch.arguments import Loader
from fastloader.epoch.session import Session
from fastloader.resume.checkpoint import State


class Hooks:
    """Does what a program with no framework needs."""

    def note_loader(self) -> None:
        """Hears that a loader is being made."""

    def start_pass(self, loader: Loader[Any], session: Session, start: Callable[[], Any]) -> Any:
        """Returns the iterator for `iter(loader)`, which `start` makes."""
        return start()

    def most_unused(self) -> int:
        """Tells how many batches of the pass that begins may be taken but unused at a save."""
        return 0

    def may_go_unread(self) -> bool:
        """Tells whether the iterator now being made is to start no workers until it is read."""
        return False

    def save(self, loader: Loader[Any], session: Session) -> State:
        return session.bookmark.save(loader)

    def load(self, loader: Loader[Any], session: Session, state: State) -> None:
        session.bookmark.load(loader, state)


current = Hooks()
_starting: ContextVar[Session | None] = ContextVar("starting", default=None)


def start_pass(
    loader: Loader[Any], session: Session, make: Callable[[], Any], asks_framework: bool = True
) -> Any:
    """Has the framework and the bookmark step in once, whichever way the pass is asked for."""
    if _starting.get() is session:
        return make()

    def make_within() -> Any:
        token = _starting.set(session)
        try:
            return make()
        finally:
            _starting.reset(token)

    start = partial(session.bookmark.start_pass, loader, make_within)
    return current.start_pass(loader, session, start) if asks_framework else start()
