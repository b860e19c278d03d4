"""Says where a framework may step into a loader's work. `integrations/hooks.py` does so."""

from collections.abc import Callable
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
