"""Chat turns that a model begins inside its own response, as it may when its thinking is cut."""

import re
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Turns:
    """The texts with which a chat template begins the assistant's turns, and anyone else's.

    One that starts with a line break is plain text, such as "User:", and counts only at the start of a line.
    """

    assistant: tuple[str, ...] = ()
    others: tuple[str, ...] = ()

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Longest first, since the assistant's header often extends the token that begins every turn."""
        headers = sorted(self.assistant + self.others, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, headers)) or '(?!)'})")

    def own_text(self, response: str) -> str | None:
        """What the model said as the assistant, or None if it began no new turn."""
        first, *rest = self.pattern.split("\n" + response)
        if not rest:
            return None
        later = (text for header, text in zip(rest[::2], rest[1::2], strict=True) if header in self.assistant)
        return "\n".join([first.removeprefix("\n"), *later])
