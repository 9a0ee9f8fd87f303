"""Makes traces of answers that have only counts, and notices a service that does not do as it is asked."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable

from thinklab.budgets.dialect import Server
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request
from thinklab.budgets.scores import Score
from thinklab.budgets.services import (
    BUDGET_RULE,
    CLAUDE_LEVEL,
    FILTERED,
    NO_SEED,
    SWITCHES,
    CellFault,
    far_past,
    is_level,
)
from thinklab.chat.model import Ask
from thinklab.errors import BackendError, ThinklabWarning
from thinklab.remote.repeats import LevelWatch, SeedWatch, is_random
from thinklab.remote.tokenless import CountedTrace, counted_scores
from thinklab.remote.usage import Said, Split, split

_EVIDENCE = 3  # outputs
_PATIENCE = 8  # outputs without thinking, since a model may choose to answer an easy problem at once
_MARKUP = 8  # tokens that an output may spend on markers, before it has any text
_NEED_NOT_THINK = ("none", "minimal", "low", "disabled", False)  # levels
_SET, _UNLIMITED = "with a budget or a level", "without a budget"
_TURN_ON = (
    "If the model thinks only when told to, give connect its switch, as in extra_body={'thinking': {'type': "
    "'enabled'}} or {'enable_thinking': True}"
)


class CountWatch:
    """Its warnings go with the traces into the run's note."""

    def __init__(self, server: Server, count: Callable[[str], int]) -> None:
        self._server, self._count, self._budget = server, count, server.fields_for(BUDGET_RULE)
        self._facts: dict[str, str] = {}
        self._scored_thinking = False
        self._seeds, self._levels = SeedWatch(), LevelWatch()
        self._votes: Counter[tuple[Hashable, bool]] = Counter()  # outputs, by their kind and whether they were so
        self._fault: str | None = None

    def trace(self, ask: Ask, policy: Policy, said: Said, demands: Collection[str]) -> CountedTrace:
        request, title = ask.request, self._server.title
        held = self._budget if request.rule.mechanism.injects else None
        budget = request.thinking if held else None
        counts = split(said, self._count, surely_thinks=bool(held and held.always and budget != 0))
        if not said.filtered:
            self._check_output(request, policy, said, counts)
            self._count_votes(request, budget, counts.thinking)
        if not request.rule.thinks:
            counts = Split(0, counts.thinking + counts.response)
        if counts.estimated:
            note = f"Totals are exact, but {title} does not count the thinking apart, so its share is estimated"
            self._facts["estimated"] = note
        if said.filtered:
            self._warn("filtered", f"A content filter of {title} stopped some outputs, which are graded as they came")
        if NO_SEED in demands:
            self._warn(NO_SEED, f"The seed was left out of the requests, since {title} refuses it")
        self._see_repeats(ask, said, counts)
        finish = "stop" if said.stopped else "response_budget" if request.response == policy.max_tokens else "length"
        scores = self._scores(said, counts) if request.logprobs else None
        facts = dict.fromkeys(demands, "") | self._facts
        end = _thinking_end(request, budget, said, counts)
        trace = CountedTrace(policy, said, counts, end, FILTERED if said.filtered else finish, facts)
        trace.scores = scores
        return trace

    def conclude(self) -> None:
        self._seeds.conclude()
        self._levels.conclude()

    def fault(self, *, at_end: bool = False) -> str | None:
        """What makes a cell untrue to its name. One more output that thinks may clear it."""
        votes = self._votes
        if votes[_UNLIMITED, True]:
            return self._fault
        if votes[_SET, True] and votes[_UNLIMITED, False] >= _EVIDENCE:
            return (
                "without a budget this model does not think, so the unlimited cell is no baseline. Give a large budget "
                f"in place of None. {_TURN_ON}"
            )
        if not votes[_SET, True] and votes[_SET, False] >= (_EVIDENCE if at_end else _PATIENCE):
            return (
                f"none of {votes[_SET, False]:,} outputs with a budget or a level has any thinking, so there is "
                f"nothing to compare. {_TURN_ON}. Claude takes its level in {CLAUDE_LEVEL}"
            )
        return self._fault

    def _check_output(self, request: Request, policy: Policy, said: Said, counts: Split) -> None:
        """Raises for an output that is itself not what its cell stands for, so that it is never stored."""
        if said.total > far_past(policy.max_tokens):
            billed = f"With max_tokens={policy.max_tokens:,}, {self._server.title} billed {said.total:,} tokens"
            if request.rule.mechanism.cuts_output and request.thinking is not None:
                raise CellFault(f"{billed}, so that limit does not cut the thinking. Leave out the truncate rule")
            self._warn("past limit", f"{billed}, so that limit seems to leave out the thinking")
        if not request.rule.thinks and (said.thinking or said.counted_thinking):
            raise CellFault(self._not_off(f"it thought for {counts.thinking:,} tokens"))

    def _count_votes(self, request: Request, budget: int | None, thinking: int) -> None:
        if not request.rule.thinks and self._is_usual("off", thinking > 0):
            self._fault = self._not_off("far more tokens are billed than shown")
        if self._budget and budget is not None and thinking >= budget / 2:
            field, past = self._budget.thinking[0], thinking > far_past(budget)
            seen = f"with {budget:,}, {self._server.title} let the model think for {thinking:,} tokens"
            if self._is_usual(budget, past):
                self._fault = (
                    f"the budget in {field} is not kept: {seen}. It may ignore that field for this model, or have a "
                    "minimum. Give larger budgets in thinking=, or sweep levels with rules=[tl.Effort(['low', 'high'])]"
                )
            if past:  # several services take a budget as a target
                self._warn("past budget", f"The budget in {field} was not kept for some outputs: {seen}")
        if budget or _asks_for_thinking(request) or (request.level and thinking):
            self._votes[_SET, thinking > 0] += 1
        elif self._budget and request.rule.mechanism.injects and budget is None:
            self._votes[_UNLIMITED, thinking > 0] += 1

    def _is_usual(self, kind: Hashable, is_so: bool) -> bool:
        """Counts one more output of a kind. It is asked after each, so a bare majority would often come by chance."""
        self._votes[kind, is_so] += 1
        return is_so and self._votes[kind, True] >= _EVIDENCE * (self._votes[kind, False] + 1)

    def _not_off(self, evidence: str) -> str:
        return (
            f"{json.dumps(self._server.off_fields)} does not turn off this model's thinking on {self._server.title}: "
            f"{evidence}. Leave out the off rule, or give connect the model's own switch, which that rule then turns "
            "off, as in extra_body={'thinking': {'type': 'enabled'}}"
        )

    def _scores(self, said: Said, counts: Split) -> list[Score]:
        """Once the service has shown that it gives them, an answer without any is kept, since it is paid for."""
        title, scores = self._server.title, counted_scores(said, counts)
        self._scored_thinking |= bool(scores and counts.thinking)
        if scores is None and (said.thinking or said.reply or said.total > _MARKUP):
            if not self._scored_thinking:
                what = "of the response alone, and none of the thinking" if said.entries else "of no token"
                raise BackendError(f"{title} gave the log-probabilities {what}: leave out logprobs=True")
            self._warn("unscored", f"For some outputs {title} gave no usable log-probabilities, and theirs are NaN")
        return scores or []

    def _see_repeats(self, ask: Ask, said: Said, counts: Split) -> None:
        request, output = ask.request, [hash((said.thinking, said.reply))] * (counts.thinking + counts.response)
        if said.thinking:  # where it is hidden, the counts and a short response may well agree
            self._levels.see_level(ask, output, whole=said.stopped)
        # Without its thinking, a short response may well repeat.
        if is_random(request.sampling) and len(said.thinking) > SeedWatch.SHORTEST:
            key = hash((repr(ask.given), request.rule, request.thinking))
            self._seeds.see(key, ask.seed, output, whole=said.stopped)

    def _warn(self, name: str, sentence: str) -> None:
        if name not in self._facts:
            self._facts[name] = sentence
            warnings.warn(sentence, ThinklabWarning, stacklevel=3)


def _asks_for_thinking(request: Request) -> bool:
    dials = (level for name, level in request.level.items() if is_level(name) or name in SWITCHES)
    return any(level not in _NEED_NOT_THINK for level in dials)


def _thinking_end(request: Request, budget: int | None, said: Said, counts: Split) -> str:
    """No service says that its budget closed the thinking, so a length just at the budget is taken to mean that."""
    if request.rule.thinks and not said.stopped and not counts.response:
        return "unfinished"
    if budget is not None:
        slack = 2 + budget * (0.1 if counts.estimated else 0.01)
        if budget - slack <= counts.thinking <= budget + slack + 6:
            return "budget"
    return "natural" if counts.thinking else "off"
