"""Notices a server that gives the same output although a seed or a level differs, and so must be ignoring it."""

import warnings
from collections.abc import Hashable

from thinklab.budgets.request import Sampling
from thinklab.budgets.services import CellFault
from thinklab.chat.model import Ask
from thinklab.errors import ThinklabWarning


def is_random(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and sampling.top_k != 1


class SeedWatch:
    """Warns, once, where outputs for one prompt come out the same under different seeds."""

    SHORTEST = 24  # tokens; the beginnings of outputs often agree by themselves
    _EVIDENCE, _EARLY_EVIDENCE = 48, 2000  # tokens that were repeated

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[int, int]] = {}
        self._pairs = self._repeats = self._repeated_tokens = 0
        self._warned = False

    def see(self, request: Hashable, seed: int, tokens: list[int], *, whole: bool) -> None:
        """`request` stands for all but the seed, and is a sampled one."""
        if not whole and len(tokens) < self.SHORTEST:
            return
        output = hash(tuple(tokens))
        if (last := self._last.get(request)) and last[0] != seed:
            self._pairs += 1
            self._repeats += last[1] == output
            self._repeated_tokens += len(tokens) * (last[1] == output)
        self._last[request] = seed, output
        self.conclude(self._EARLY_EVIDENCE)

    def conclude(self, evidence: int = _EVIDENCE) -> None:
        if not self._warned and self._repeated_tokens >= evidence and self._repeats >= 0.9 * self._pairs:
            self._warned = True
            self._report(f"{self._repeats} of {self._pairs}")

    def _report(self, share: str) -> None:
        """A model that is sure of every token does the same, and then the samples are right."""
        message = (
            f"different seeds gave identical samples in {share} pairs, so further samples add no information. Either "
            "the model is that sure, or the server ignores the seed or the temperature, or caches its answers."
        )
        warnings.warn(message, ThinklabWarning, stacklevel=3)


class LevelWatch(SeedWatch):
    """Refuses the levels of an `Effort` where they give the same outputs under one seed."""

    def _report(self, share: str) -> None:
        raise CellFault(
            f"different levels gave identical outputs in {share} pairs, so the server ignores the field that holds "
            "them. Give tl.Effort the field= that it reads. For llama.cpp and the like, that is the template's "
            "argument inside chat_template_kwargs, as in 'chat_template_kwargs.reasoning_effort'."
        )

    def see_level(self, ask: Ask, tokens: list[int], *, whole: bool) -> None:
        if level := ask.request.level:
            rest = repr(ask.given), ask.seed, ask.request.response, *level
            self.see(hash(rest), hash(repr(level)), tokens, whole=whole)
