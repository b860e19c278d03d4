"""One change to a program, with what it should gain."""

import dataclasses
from typing import Literal

from fastloader.contract.pickles import storable

Place = Literal["argument", "opening", "statement", "top", "environment", "shell"]

_INSTRUCTIONS: dict[Place, str] = {
    "argument": "pass `{}` to the loader",
    "opening": "pass `{}` where the data is opened",
    "statement": "put `{}` before the loop",
    "top": "put `{}` at the top of the script",
    "environment": "run with `{}` in the environment",
    "shell": "replace it, starting from the code that `{}` prints",
}
_VACUOUS_BOUND = 100  # It says only that the loop does little but wait.


@storable
@dataclasses.dataclass(frozen=True)
class Remedy:
    finding: str  # What was measured, as whole sentences.
    line: str
    place: Place
    gain: float | None  # How many times as fast the loop should get. None if it saves memory.
    is_bound: bool = False  # The gain is the most that it can give, and not an estimate.
    condition: str = ""  # What only the user can know, as a clause that begins with "If".

    def __str__(self) -> str:
        instruction = _INSTRUCTIONS[self.place].format(self.line)
        if self.condition:
            instruction = f"{self.condition}, {instruction}"
        text = f"{self.finding} {instruction[0].upper()}{instruction[1:]}"
        if self.gain is None:
            return f"{text}."
        if self.is_bound and self.gain >= _VACUOUS_BOUND:
            return f"{text}: it can remove most of the wait."
        times = f"{self.gain:.1f}" if self.gain < 10 else f"{self.gain:,.0f}"
        return f"{text}: {'up to' if self.is_bound else 'about'} {times}x as fast."
