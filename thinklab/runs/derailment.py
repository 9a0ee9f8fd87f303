"""Notices where forced closes derail the model, and says what to inject instead.

A response is derailed if, after a forced close, the model began a new turn, reopened its thinking or closed it again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from thinklab.budgets.completion import padding_around
from thinklab.budgets.mechanisms import QWEN_SENTENCE
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import server_settings
from thinklab.budgets.startup import shell_word
from thinklab.runs.cells import unlimited_last
from thinklab.runs.notes import with_commands
from thinklab.runs.record import Record
from thinklab.runs.settings import Settings

MANY = 0.2  # of the forced closes at any one thinking budget
FEWEST = 3  # derailed responses
FEWEST_EARLY = 8  # while a sweep runs, since looking again and again finds more flukes
CLOSES_TO_READ = 32
_TRY_OTHERS = "Try other sequences, with tl.Rule(..., inject=)."


class Tally(NamedTuple):
    forced: int = 0
    derailed: int = 0

    def many(self, fewest: int = 1) -> bool:
        return self.derailed >= max(fewest, MANY * self.forced)


@dataclass
class Derailments:
    """Each rule's forced closes by thinking budget, and the model's own closes.

    A sample counts once for each rule and thinking budget: as derailed if it is so under any response budget.
    """

    tallies: dict[str, dict[float, Tally]] = field(default_factory=dict)
    closes: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of_samples(cls, samples: pd.DataFrame, closes: Mapping[str, int]) -> "Derailments":
        found = cls(closes=Counter(closes))
        if "derailed" not in samples or not samples["derailed"].any():
            return found
        columns = ["rule", "thinking_budget", "problem_id", "sample", "derailed"]  # so that no response is copied
        columns += ["question_hash"] * ("question_hash" in samples)
        rows = samples[columns][_is_forced(samples["thinking_end"], samples["response_tokens"])]
        keys = [rows["rule"], rows["thinking_budget"].to_numpy(float, na_value=math.inf)]
        keys += [rows[name] for name in columns[2:] if name != "derailed"]
        derailed = rows["derailed"].groupby(keys, sort=False, dropna=False).any()
        for (label, thinking), *counts in derailed.groupby(level=[0, 1], sort=False).agg(["size", "sum"]).itertuples():
            found.tallies.setdefault(label, {})[thinking] = Tally(*map(int, counts))
        return found

    def add(self, record: Record, marker: str | None) -> None:
        derailed: dict[tuple[str, float], bool] = {}
        for cell, row in record.rows.items():
            if _is_forced(row.outcome.thinking_end, row.outcome.response_tokens):
                key = cell.rule, unlimited_last(cell.thinking_budget)
                derailed[key] = derailed.get(key, False) or row.outcome.derailed
        for (label, thinking), strayed in derailed.items():
            tally = self.tallies.setdefault(label, {}).get(thinking, Tally())
            self.tallies[label][thinking] = Tally(tally.forced + 1, tally.derailed + strayed)
        if self.closes.total() < CLOSES_TO_READ and not any(branch.start for branch in record.branches):
            self.closes += own_closes([record], marker)

    def flagged(self, fewest: int = FEWEST) -> list[str]:
        """The rules under which many forced closes derail."""
        return [
            label
            for label, by_budget in self.tallies.items()
            if any(tally.many(fewest) for tally in (*by_budget.values(), self._total(label, by_budget)))
        ]

    def caveat(self, label: str, rules: Mapping[str, Rule], settings: Settings) -> str:
        """What is wrong under a flagged rule, and what to do. A bare table has neither rules nor settings."""
        budgets = sorted(budget for budget, tally in self.tallies[label].items() if tally.many())
        forced, derailed = self._total(label, budgets)
        said = (
            f"Under the rule {label}, at thinking {_listed(budgets)}, {derailed:,} of {forced:,} forced closes "
            f"({derailed / forced:.0%}) derailed: the model began a new turn or went on thinking. Those cells measure "
            "the injected sequence more than the budget."
        )
        totals = {other: self._total(other, budgets) for other in self.tallies if other not in self.flagged()}
        rivals = {other: tally for other, tally in totals.items() if tally.forced and not tally.many()}
        if rivals:
            best = min(rivals, key=lambda other: rivals[other].derailed / rivals[other].forced)
            said += f" Under {best}, {rivals[best].derailed:,} of {rivals[best].forced:,} derailed."
        if label not in rules:
            return said if rivals else f"{said} {_TRY_OTHERS}"
        if any(rules[other].kind == rules[label].kind for other in rivals):
            return said
        return f"{said} {self._advice(rules[label], rules.values(), settings)}"

    def _total(self, label: str, budgets: Iterable[float]) -> Tally:
        return Tally(*map(sum, zip(*(self.tallies[label].get(budget, Tally()) for budget in budgets), strict=True)))

    def _advice(self, rule: Rule, rules: Iterable[Rule], settings: Settings) -> str:
        model = settings.model
        marker, by_chat = model.closing_marker, model.by_chat
        if self.closes or model.own_padding:
            own = self.closes.most_common(1)[0][0] if self.closes else marker.join(model.own_padding)
            said = f"The model itself closes its thinking with {own!r}."
        else:
            own = model.format.lead or marker.join(model.format.padding)
            said = "No trunk has closed by itself, so the model's own way is not known."
        flags = ""
        if "inject" not in rule.mechanism.options:
            said += f" The {rule.kind} rule's server can inject nothing but the marker."
            if by_chat:
                return said
            rule, flags = Rule("operator"), "--rules operator "
        if rule.mechanism.marker_last:
            own = own[: own.index(marker)] + marker
        tried = {settings.injected_text(other) for other in rules if other.kind == rule.kind}
        sequence = next((text for text in (own, QWEN_SENTENCE + own) if text not in tried), None)
        if sequence is None:
            return _TRY_OTHERS
        if sequence != own:
            said += f" The run already injects {own!r}, so try a sentence before it."
        if by_chat and (ways := server_settings(rule.kind, sequence, model.think_start, model.name)):
            said += " Start the server with this setting, connect with this option, and sweep into a new folder:"
            return with_commands(said, [*ways, f"think_truncate_prompt={sequence!r}"])
        options = rule.injecting(sequence).to_json()
        given = "".join(f", {name}={value!r}" for name, value in options.items() if name not in ("kind", "label"))
        said += " Run the same sweep with this rule added to its rules, or with this flag:"
        return with_commands(said, [f"tl.Rule({rule.kind!r}{given})", f"{flags}--inject {shell_word(sequence)}"])


def _is_forced(thinking_end: Any, response_tokens: Any) -> Any:
    """For one output, or for columns. An EOS in the thinking has a response only if a rule closed it there."""
    return (thinking_end == "budget") | ((thinking_end == "eos") & (response_tokens > 0))


def _listed(budgets: list[float]) -> str:
    *others, last = ("unlimited" if budget == math.inf else f"{budget:.0f}" for budget in budgets)
    return f"{', '.join(others)} and {last}" if others else last


def own_closes(records: Iterable[Record], marker: str | None) -> Counter[str]:
    """How the trunks that closed by themselves did so: the marker, with the white space before and after it."""
    closes: Counter[str] = Counter()
    for record in records:
        natural = (row for row in record.rows.values() if row.outcome.thinking_end == "natural")
        if marker and (row := max(natural, key=lambda row: row.outcome.total_tokens, default=None)):
            before, after = padding_around(record.path(row.branch)[1], row.outcome.reply_at, marker)
            closes[before + marker + after] += 1
    return closes
