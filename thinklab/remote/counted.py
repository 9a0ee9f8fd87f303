"""Makes traces of answers that have only counts, and notices a service that does not do as it is asked."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Collection

from thinklab.budgets.dialect import Server
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request
from thinklab.budgets.scores import Score
from thinklab.budgets.services import BUDGET_RULE, NO_SEED, far_past
from thinklab.chat.model import Ask
from thinklab.errors import BackendError, ThinklabWarning
from thinklab.remote.repeats import LevelWatch, SeedWatch, is_random
from thinklab.remote.tokenless import CountedTrace, counted_scores
from thinklab.remote.usage import Said, Split, split

_EVIDENCE = 3  # outputs without thinking
_MARKUP = 8  # tokens that an output may spend on markers, before it has any text
_NOT_WARNED_OF = ("estimated",)


class CountWatch:
    """Each finding is warned of once, and goes with the traces into the run's note."""

    def __init__(self, server: Server, count: Callable[[str], int]) -> None:
        self._server, self._count, self._budget = server, count, server.fields_for(BUDGET_RULE)
        self._facts: dict[str, str] = {}
        self._scored_thinking = False
        self._seeds, self._levels = SeedWatch(), LevelWatch()
        self._thought: Counter[tuple[bool, bool]] = Counter()  # by whether it had a budget, and whether it thought

    def trace(self, ask: Ask, policy: Policy, said: Said, demands: Collection[str]) -> CountedTrace:
        request, title = ask.request, self._server.title
        held = self._budget if request.rule.mechanism.injects else None
        budget = request.thinking if held else None
        counts = split(said, self._count, surely_thinks=bool(held and held.always and budget != 0))
        if not request.rule.thinks:
            counts = self._without_thinking(said, counts)
        if counts.estimated:
            self._note(
                "estimated",
                f"Totals are exact, but {title} does not count the thinking apart, so its share is estimated",
            )
        if said.filtered:
            self._note("filtered", f"A content filter of {title} stopped some outputs, and those count as cut off")
        if said.total > far_past(policy.max_tokens):
            self._note(
                "past limit",
                f"With max_tokens={policy.max_tokens:,}, {title} billed {said.total:,} tokens, so that limit seems to "
                "leave out the thinking. The truncate rule and a dry run's bound on the tokens do not hold here",
            )
        if NO_SEED in demands:
            self._note(NO_SEED, f"The seed was left out of the requests, since {title} refuses it")
        if held and budget is not None and counts.thinking > far_past(budget):
            self._note(
                "past budget",
                f"The budget in {held.thinking[0]} was not kept: with {budget:,}, {title} let the model think for "
                f"{counts.thinking:,} tokens. It may ignore that field for this model, or have a minimum. The results "
                "show what it did, and not what was asked for",
            )
        if held and budget != 0:
            self._see_thinking(budget is not None, counts.thinking > 0)
        self._see_repeats(ask, said, counts)
        finish = "stop" if said.stopped else "response_budget" if request.response == policy.max_tokens else "length"
        scores = self._scores(said, counts) if request.logprobs else None
        facts = dict.fromkeys(demands, "") | self._facts
        trace = CountedTrace(policy, said, counts, _thinking_end(request, budget, said, counts), finish, facts)
        trace.scores = scores
        return trace

    def conclude(self) -> None:
        self._seeds.conclude()
        self._levels.conclude()

    def _scores(self, said: Said, counts: Split) -> list[Score]:
        """Once the service has shown that it gives them, an answer without any is kept, since it is paid for."""
        title, scores = self._server.title, counted_scores(said, counts)
        self._scored_thinking |= bool(scores and counts.thinking)
        if scores is None and (said.thinking or said.reply or said.total > _MARKUP):
            if not self._scored_thinking:
                what = "of the response alone, and none of the thinking" if said.entries else "of no token"
                raise BackendError(f"{title} gave the log-probabilities {what}: leave out logprobs=True")
            self._note("unscored", f"For some outputs {title} gave no usable log-probabilities, and theirs are NaN")
        return scores or []

    def _without_thinking(self, said: Said, counts: Split) -> Split:
        asked = f"{json.dumps(self._server.off_fields)} does not turn off this model's thinking on {self._server.title}"
        if said.thinking or said.counted_thinking:
            raise BackendError(f"{asked}: it thought for {counts.thinking:,} tokens. Leave out the off rule")
        if counts.thinking:
            self._note("hidden", f"Far more tokens were billed than shown under the off rule, so perhaps {asked}")
        return Split(0, counts.thinking + counts.response)

    def _see_thinking(self, budgeted: bool, thought: bool) -> None:
        seen = self._thought
        seen[budgeted, thought] += 1
        if seen[True, False] >= _EVIDENCE and not seen[True, True]:
            self._note("no thinking", "No output with a budget has any thinking, so the model may not think here")
        elif seen[False, False] >= _EVIDENCE and not seen[False, True] and seen[True, True]:
            self._note(
                "off by default",
                "Without a budget this model does not think, so the unlimited cell is no baseline: give a large "
                "budget in place of None",
            )

    def _see_repeats(self, ask: Ask, said: Said, counts: Split) -> None:
        request, output = ask.request, [hash((said.thinking, said.reply))] * (counts.thinking + counts.response)
        self._levels.see_level(ask, output, whole=said.stopped)
        # Without its thinking, a short response may well repeat.
        if is_random(request.sampling) and len(said.thinking) > SeedWatch.SHORTEST:
            key = hash((repr(ask.given), request.rule, request.thinking))
            self._seeds.see(key, ask.seed, output, whole=said.stopped)

    def _note(self, name: str, sentence: str) -> None:
        if name not in self._facts:
            self._facts[name] = sentence
            if name not in _NOT_WARNED_OF:
                warnings.warn(sentence, ThinklabWarning, stacklevel=3)


def _thinking_end(request: Request, budget: int | None, said: Said, counts: Split) -> str:
    """No service says that its budget closed the thinking, so a length just at the budget is taken to mean that."""
    if request.rule.thinks and not said.stopped and not counts.response:
        return "unfinished"
    if budget is not None:
        slack = 2 + budget * (0.1 if counts.estimated else 0.01)
        if budget - slack <= counts.thinking <= budget + slack + 6:
            return "budget"
    return "natural" if counts.thinking else "off"
