"""Whether the closes of a stored or imported run pile up, so that a server must have forced them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from thinklab.budgets.pileup import Pile, find_pile
from thinklab.budgets.servers import SERVERS
from thinklab.runs.settings import Settings

_DRIFT = 0.002  # of a length, where text was tokenised again


def pileup_caveat(found: tuple[Pile, str | None] | None) -> str | None:
    return found[0].warning(found[1]) if found else None


def pileup(samples: pd.DataFrame, settings: Settings) -> tuple[Pile, str | None] | None:
    """The pile, and the name of the limit that it is a share of, if that is known."""
    logged, backend = bool(settings.traces.name), settings.model.backend
    if backend not in SERVERS and not logged:  # the local engine has no budget of its own
        return None
    lengths, closed = _distinct_outputs(samples, settings)
    if not closed.any():
        return None
    slack = 1.0 + (2 + _DRIFT * lengths) * (logged or settings.model.by_chat)
    for name, limit, spread in _limits(samples, settings):
        pile = find_pile(lengths, limit - spread, closed, slack + spread)
        # A limit that varies makes many fractions look round, so there the pile must lie high.
        if pile and pile.is_round and (not spread or pile.fraction >= 0.5):
            return pile, name
    pile = find_pile(lengths, 1.0, closed, slack)
    return (pile, None) if pile else None


def _distinct_outputs(samples: pd.DataFrame, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Each problem's thinking lengths, and whether it closed there. Cells repeat these, as greedy samples do."""
    lengths = samples["thinking_tokens"].to_numpy(np.int64, na_value=0)
    closed = (samples["thinking_end"] == "natural").to_numpy(bool, na_value=False)
    problem = pd.factorize(samples["problem_id"], use_na_sentinel=False)[0]
    size = 2 * (lengths.max(initial=0) + 1)
    codes = problem * size + 2 * lengths + closed
    if settings.model.by_chat:  # a request's own budget replaces the server's
        codes = codes[samples["thinking_budget"].isna().to_numpy()]
    codes = pd.unique(codes) % size
    return codes // 2, codes % 2 == 1


def _limits(samples: pd.DataFrame, settings: Settings) -> Iterator[tuple[str, float, float]]:
    """What a trunk's request may have had as max_tokens: its name, its largest value, and half of its range."""
    if settings.max_tokens:
        yield f"max_tokens ({settings.max_tokens:,})", settings.max_tokens, 0.0
    if not settings.traces.imported and pd.notna(largest := samples["thinking_budget"].max()):
        yield f"the largest thinking budget ({largest:,.0f})", largest + 1.0, 0.0
    context = settings.model.context
    if context and context - settings.longest_prompt < (settings.max_tokens or context):
        yield "what the prompt left of the context", context, settings.longest_prompt / 2
