"""Watches where a server's outputs close their thinking, to notice a budget that nobody asked for."""

import warnings
from collections.abc import Callable, Sequence

from thinklab.budgets.pileup import FEWEST, find_pile
from thinklab.budgets.services import CellFault
from thinklab.errors import ThinklabWarning

_REMEMBERED = 4096  # requests


class CloseWatch:
    """Looks for closes that pile up at one fraction of each request's own max_tokens."""

    def __init__(self, is_forced: Callable[[float], bool] = lambda fraction: False) -> None:
        self._is_forced = is_forced  # asks the server, since a model's own lengths may agree too
        self._seen: dict[tuple[int, int, int, bool], None] = {}  # a prompt that repeats its output counts once
        self._next_look = 2 * FEWEST
        self._count = 0
        self._warned = False

    def see(self, prompt: Sequence[int], thought: int, max_tokens: int, *, closed: bool) -> None:
        """For a request that began in the thinking, and had no budget."""
        self._seen[hash(tuple(prompt)), thought, max_tokens, closed] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._count += 1
        if self._count >= self._next_look:
            self._next_look += min(self._count, _REMEMBERED // 4)
            self.conclude()

    def conclude(self) -> None:
        if self._warned or len(self._seen) < FEWEST:
            return
        _, lengths, limits, closed = zip(*self._seen, strict=True)
        if pile := find_pile(lengths, limits, closed):
            if self._is_forced(pile.fraction):
                raise CellFault(
                    f"the server closes the thinking at {pile.fraction:.0%} of each request's max_tokens, so larger "
                    "budgets cannot be measured. Lift that budget of its own, and sweep into a new out="
                )
            self._warned = True
            warnings.warn(pile.warning("the request's max_tokens"), ThinklabWarning, stacklevel=2)
