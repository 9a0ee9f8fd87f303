"""The markers around a thinking block: finding out which a model uses, and finding them among tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from thinklab.budgets.checks import nonempty_text, token_ids
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.errors import InputError

KNOWN_PAIRS = {
    "<think>": "</think>",
    "<thought>": "</thought>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}


def first_index(tokens: list[int], wanted: Collection[int], start: int = 0) -> int | None:
    """The first place from `start` that holds one of `wanted`."""
    rest = tokens[start:]
    for token in wanted:  # this runs for every request in every step, and mostly finds nothing
        if token in rest:
            return start + min(rest.index(other) for other in wanted if other in rest)
    return None


class Marker:
    """A text to look for. One of several tokens is matched on bytes, as a model may split it in any way."""

    def __init__(self, text: str, vocabulary: Vocabulary, *, by_id: bool = True) -> None:
        self.text = text
        self.ids = vocabulary.encode_fragment(text)
        self.id = self.ids[0] if by_id and len(self.ids) == 1 else None
        self._bytes = text.encode()
        self._vocabulary = vocabulary

    def find(self, tokens: list[int], start: int = 0, floor: int = 0) -> tuple[int, int] | None:
        """The token range of the first occurrence that is completed from `start` on and begins from `floor` on."""
        if self.id is not None:
            at = first_index(tokens, (self.id,), start)
            return None if at is None else (at, at + 1)
        base = max(start - len(self._bytes), floor)
        pieces = self._vocabulary.pieces(tokens[base:])
        seen = sum(map(len, pieces[: start - base]))
        at = b"".join(pieces).find(self._bytes, max(seen - len(self._bytes) + 1, 0))
        if at < 0:
            return None
        ends = list(accumulate(map(len, pieces)))
        return base + bisect_right(ends, at), base + bisect_left(ends, at + len(self._bytes)) + 1

    def complete(self, tokens: list[int], inject: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """Fits `inject` to a cut after `tokens`, so that a marker under way is finished and not repeated.

        Returns how many of the tokens belong to the marker, and what is left to inject.
        """
        if self.id is not None:
            return 0, inject
        pieces = self._vocabulary.pieces(tokens[-len(self._bytes) :])
        tail, injected = b"".join(pieces), b"".join(self._vocabulary.pieces(inject))
        begun = next(size for size in range(len(self._bytes) - 1, -1, -1) if tail.endswith(self._bytes[:size]))
        at = injected.find(self._bytes)
        if at < 0 or not self._bytes[:begun].strip():  # a line break alone is no sign of a marker
            return 0, inject
        rest = injected[at + begun :]
        for skip in range(len(inject)):
            if b"".join(self._vocabulary.pieces(inject[skip:])) == rest:
                left = inject[skip:]
                break
        else:
            try:
                left = self._vocabulary.encode_fragment(rest.decode())
            except UnicodeDecodeError:  # the cut is inside one of the marker's characters
                return 0, inject
        return bisect_left(list(accumulate(map(len, reversed(pieces)))), begun) + 1, left


class PromptState(NamedTuple):
    """Where a prompt leaves the thinking block."""

    opened: bool = False
    closed: bool = False
    inside: int = 0  # tokens of the prompt within the open block


@dataclass(frozen=True)
class Markers:
    """A model's markers, and the sequence that the `operator` rule injects. A text marker has no `start`."""

    start: Marker | None
    end: Marker
    inject: tuple[int, ...]

    def prompt_state(self, turn: list[int], vocabulary: Vocabulary) -> PromptState:
        """The state at the end of a prompt. Only the last block of the last turn counts."""
        ours = {self.end.id, self.start.id if self.start else None}
        controls = {token for token, text in vocabulary.added.items() if text.startswith(("<", "["))} - ours
        breaks = (i for i in range(len(turn) - 1, -1, -1) if turn[i] in controls)
        turn = turn[next(breaks, -1) + 1 :]
        text = vocabulary.decode(turn)
        if text.rstrip().endswith(self.end.text.strip() or self.end.text):
            return PromptState(closed=True)
        if self.start is None:
            return PromptState(opened=True)
        if text.rfind(self.start.text) <= text.rfind(self.end.text):
            return PromptState()
        after = 0
        while found := self.start.find(turn, after):
            after = found[1]
        return PromptState(opened=True, inside=len(turn) - after)


def find_markers(
    vocabulary: Vocabulary,
    template: str,
    *,
    think_start: str | None = None,
    think_end: str | None = None,
    think_truncate_prompt: str | None = None,
    think_truncate_prompt_ids: Sequence[int] | None = None,
) -> Markers | None:
    """The markers given, or those that the tokenizer or the chat template knows. None for a model without any."""
    added = set(vocabulary.added.values())
    known = {start: end for start, end in KNOWN_PAIRS.items() if end in added or start in template or end in template}
    for name, value in (("think_start", think_start), ("think_end", think_end)):
        if value is not None:
            nonempty_text(name, value)
    if think_start is None and think_end is None:
        think_start = min(known, key=lambda start: start not in template, default=None)
    elif think_start is None:
        think_start = next((start for start, end in known.items() if end == think_end), None)
    if think_end is None and think_start is not None:
        think_end = KNOWN_PAIRS.get(think_start) or next(iter(known.values()), None)
        if think_end is None:
            raise InputError(f"think_start={think_start!r} needs its closing marker: give think_end too")

    inject = _injected(vocabulary, think_truncate_prompt, think_truncate_prompt_ids)
    if think_end is None:
        if inject:
            raise no_markers_error("an injected sequence")
        return None
    if think_start == think_end:
        raise InputError(f"think_start and think_end must differ, but both are {think_end!r}")
    end = Marker(think_end, vocabulary)
    return Markers(Marker(think_start, vocabulary) if think_start else None, end, inject or end.ids)


def no_markers_error(what: str, field: str | None = None) -> InputError:
    return InputError(
        f"{what} cannot be enforced: this model does not think, or no marker such as </think> was found in its "
        "tokenizer or chat template. Name its closing marker with think_end= (--think-end); for an ordinary instruct "
        'model a text such as think_end="\\n\\nThe final answer is" makes all that precedes it the thinking.',
        field,
    )


def _injected(vocabulary: Vocabulary, text: str | None, ids: Sequence[int] | None) -> tuple[int, ...]:
    if text is not None and ids is not None:
        raise InputError("give think_truncate_prompt or think_truncate_prompt_ids, not both")
    if text is not None:
        return vocabulary.encode_fragment(nonempty_text("think_truncate_prompt", text))
    return () if ids is None else tuple(token_ids("think_truncate_prompt_ids", ids, len(vocabulary)))
