"""Finds out whether a server gives log-probabilities, and whether they are the model's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from thinklab.budgets.request import Sampling
from thinklab.budgets.scores import Score
from thinklab.errors import BackendError

TEXT, TOKENS = "So the other cup, of which Noor", 12  # no model is sure of what follows
_HOT = Sampling(temperature=2.0, top_p=1e-4)  # it draws the greedy tokens, by way of the temperature and a filter
_ROUNDING = 0.25  # nats by which two runs in bfloat16 may differ


class Offer(NamedTuple):
    lack: str | None = None  # why it has none to use
    processed: bool = False  # they are of the distribution after the temperature or the filters


@dataclass
class LogprobTrial:
    ask: Callable[[Sampling, bool], list[tuple[int, Score]]]  # a short output, with log-probabilities or without

    @cached_property
    def offer(self) -> Offer:
        try:
            greedy = self.ask(Sampling(), True)
        except BackendError as failure:
            self.ask(Sampling(), False)  # a server that is merely failing raises
            return Offer(str(failure))
        logprobs = _known(greedy)
        if not logprobs:
            return Offer(f"asked for those of {TOKENS} tokens, it gave none")
        if len(logprobs) < len(greedy) / 3:
            return Offer(f"it gave only {len(logprobs)} for {len(greedy)} tokens, as speculative decoding can cause")
        if any(not math.isnan(score[1]) for _, score in greedy):  # only thinklab serve gives entropies
            return Offer()
        if max(logprobs) > 1e-3:
            return Offer("it gives numbers above 0, so probably logits")
        if not any(logprobs):
            return Offer("it gives 0 for every greedy token, so its values are those after top-k")
        hot = self.ask(_HOT, True)
        same = takewhile(lambda pair: pair[0][0] == pair[1][0], zip(greedy, hot, strict=False))
        moved = any(abs(first[0] - second[0]) > _ROUNDING for (_, first), (_, second) in same)
        return Offer(processed=moved or set(_known(hot)) == {0})


def _known(output: list[tuple[int, Score]]) -> list[float]:
    return [score[0] for _, score in output if not math.isnan(score[0])]
