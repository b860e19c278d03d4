"""One change to a program, with what it should gain."""

import dataclasses
from typing import Literal

from fastloader.contract.pickles import storable

Place = Literal["argument", "opening", "statement", "top", "worker", "environment", "shell"]

_INSTRUCTIONS: dict[Place, str] = {
    "argument": "pass `{}` to the loader",
    "opening": "pass `{}` where the data is opened",
    "statement": "put `{}` before the loop",
    "top": "put `{}` at the top of the script",
    "worker": "put `{}` at the end of a worker_init_fn",
    "environment": "run with `{}` in the environment",
    "shell": "replace it, starting from the code that `{}` prints",
}
_MOST_ERROR = 2  # A gain that may be further off than this factor is not stated.


@storable
@dataclasses.dataclass(frozen=True)
class Remedy:
    finding: str  # What was measured, as whole sentences.
    line: str
    place: Place
    gain: float | None  # How many times as fast the loop should get. None if it saves memory.
    is_bound: bool = False  # The gain is the most that it can give, and not an estimate.
    condition: str = ""  # What only the user can know, as a clause that begins with "If".
    is_rough: bool = False  # The gain is good only for ranking.

    @property
    def stated_gain(self) -> float | None:
        """Gives the gain if it can be trusted. The truth may lie anywhere below a bound."""
        is_loose = self.is_bound and (self.gain or 0) > _MOST_ERROR
        return None if self.is_rough or is_loose else self.gain

    def __str__(self) -> str:
        instruction = _INSTRUCTIONS[self.place].format(self.line)
        if self.condition:
            instruction = f"{self.condition}, {instruction}"
        text = f"{self.finding} {instruction[0].upper()}{instruction[1:]}"
        if (gain := self.stated_gain) is None:
            return f"{text}."
        times = f"{gain:.1f}" if gain < 10 else f"{gain:,.0f}"
        return f"{text}: {'up to' if self.is_bound else 'about'} {times}x as fast."
