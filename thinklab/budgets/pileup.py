"""Notices closes of the thinking that pile up at one fraction of a limit, as under a server's default budget.

A model's own closes thin out as outputs get longer. Under a hidden budget they end in a spike, with nothing beyond.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinklab.budgets.servers import SERVERS

FEWEST = 4  # closes in a pile
_SHORTEST = 16  # tokens; below this are empty thinking blocks
_LONG = 256  # tokens; short thinking can be so formulaic that its lengths agree, so there the fraction must be round
_ROUND = 0.05
_BAND = 0.25  # the share of the lengths below a pile that shows how dense closes are by themselves
_STRAYS = 0.1  # of a pile: the outputs that may think on beyond it
_SPIKE, _SURPRISE = 4.0, 8.0  # times the expected count; and minus the log of a bound on its chance

Numbers = Sequence[float] | np.ndarray


class Pile(NamedTuple):
    closes: int
    outputs: int  # all that closed, or thought on beyond the pile
    fraction: float
    tokens: int  # the median length
    is_round: bool

    def warning(self, limit: str | None) -> str:
        """`limit` names what the fraction is of, if that is known."""
        place = f"{self.fraction:.0%} of {limit}" if limit else f"about {self.tokens:,} tokens"
        known = "".join(
            f" {server.title} gives some models one of {default.share:.0%} of max_tokens by default."
            for server in SERVERS.values()
            if (default := server.default_budget)
        )
        return (
            f"In {self.closes:,} of {self.outputs:,} outputs the thinking closed at {place}, and it hardly ever went "
            "further. The server probably has a thinking budget of its own, so these closes are not the model's, and "
            f"larger budgets look worse than they are.{known} Lift that budget, and generate the outputs again."
        )


def find_pile(
    lengths: Numbers, limits: Numbers | float, closed: Sequence[bool] | np.ndarray, slack: Numbers | float = 1.0
) -> Pile | None:
    """`lengths` are the thinking tokens of distinct outputs, each off by up to `slack`. Some have not `closed`."""
    tokens, is_close = np.asarray(lengths, float), np.asarray(closed, bool)
    scale = np.broadcast_to(np.asarray(limits, float), tokens.shape)
    centres, margins = tokens / scale, np.asarray(slack) / scale + 1e-9
    low, high = centres - margins, centres + margins
    places, first = np.unique(centres[is_close], return_index=True)
    margin, length = margins[is_close][first], tokens[is_close][first]

    def up_to(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(values), ends)

    earlier = up_to(high[is_close], places)
    pile, beyond = up_to(low[is_close], places) - earlier, len(low) - up_to(low, places)
    below = np.maximum(earlier - up_to(high[is_close], (1 - _BAND) * (places - margin)), 0)
    expected = (below + 1) * 2 * margin / np.maximum(_BAND * (places - margin), 1e-12)
    surprise = pile * np.log(pile / expected) - pile + expected  # Chernoff's bound for a Poisson count
    nearest = np.round(places / _ROUND) * _ROUND
    is_round = (np.abs(places - nearest) <= margin) & (nearest >= 0.25) & (nearest < 1)
    found = (pile >= np.maximum(FEWEST, _SPIKE * expected)) & (surprise >= _SURPRISE) & (beyond <= _STRAYS * pile)
    found &= np.where(is_round, length >= _SHORTEST, length >= _LONG)
    if not found.any():
        return None
    best = np.argmax(np.where(found, pile + is_round / 2, 0))
    place = places[best]
    members, outputs = is_close & (low < place) & (place <= high), int((is_close | (low >= place)).sum())
    fraction = nearest[best] if is_round[best] else place
    return Pile(int(pile[best]), outputs, float(fraction), int(np.median(tokens[members])), bool(is_round[best]))
