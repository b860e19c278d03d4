"""Replaces the passwords and signatures in URLs with stand-ins, so that no message shows one."""

import re

from fastloader.contract.pickles import storable

_SECRET = re.compile(
    r"""(?P<before>
        ://[^/?#@:\s]*:(?=[^/?#\s]+@)                 # A password.
      | https?://(?=[^/?#@:\s]+@)                     # A token in place of a user.
      | [?&][\w.-]*(?:sig|token|key|credential|secret|pass|auth|policy)[\w.-]*=
    )(?P<secret>(?<!=)[^/?#\s]+(?=@)|(?<==)[^&\s'"]+)""",
    re.IGNORECASE | re.VERBOSE,
)
_STAND_IN = re.compile(r"<hidden-\d+>")


def masked(text: str) -> str:
    return _SECRET.sub(r"\g<before><hidden>", text)


@storable
class Secrets(dict[str, str]):
    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}

    def hide(self, url: str) -> str:
        def stand_in(match: re.Match[str]) -> str:
            secret = match["secret"]
            if _STAND_IN.fullmatch(secret):
                return match[0]
            name = self._stand_ins.setdefault(secret, f"<hidden-{len(self) + 1}>")
            self[name] = secret
            return match["before"] + name

        return _SECRET.sub(stand_in, url)

    def reveal(self, name: str) -> str:
        return _STAND_IN.sub(lambda match: self.get(match[0], match[0]), name) if self else name
