"""Notices where forced closes derail the model, and says what to inject instead.

A response is derailed if, after a forced close, the model began a new turn, reopened its thinking or closed it again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from thinklab.budgets.completion import to_text
from thinklab.budgets.rules import QWEN_SENTENCE, Rule
from thinklab.sweeps.plan import unlimited_last
from thinklab.sweeps.record import Record
from thinklab.sweeps.sequences import inject_flag, injected_text, server_settings

MANY = 0.2  # of the forced closes at any one thinking budget
FEWEST = 3  # derailed responses
FEWEST_EARLY = 8  # while a sweep runs, since looking again and again finds more flukes
CLOSES_TO_READ = 32
_BUDGETS = {"thinking": "thinking_budget", "response": "response_budget"}


class Tally(NamedTuple):
    forced: int
    derailed: int

    def many(self, fewest: int) -> bool:
        return self.derailed >= max(fewest, MANY * self.forced)


@dataclass
class Derailments:
    """Each rule's forced closes by thinking budget, at the largest response budget; and the model's own closes."""

    tallies: dict[str, dict[float, Tally]] = field(default_factory=dict)
    closes: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of_samples(cls, samples: pd.DataFrame, closes: Mapping[str, int]) -> "Derailments":
        found = cls(closes=Counter(closes))
        if "derailed" not in samples or not samples["derailed"].any():
            return found
        cut = samples.loc[samples["thinking_end"] == "budget", ["rule", "derailed", *_BUDGETS.values()]]
        rows = cut.assign(**{name: cut[column].to_numpy(float, na_value=math.inf) for name, column in _BUDGETS.items()})
        rows = rows[rows["response"] == rows.groupby("rule")["response"].transform("max")]
        counts = rows.groupby(["rule", "thinking"], sort=False)["derailed"].agg(["size", "sum"])
        for (label, thinking), forced, derailed in counts.itertuples():
            found.tallies.setdefault(label, {})[thinking] = Tally(int(forced), int(derailed))
        return found

    def add(self, record: Record, marker: str | None) -> None:
        longest = max(unlimited_last(cell.response) for cell in record.rows)
        for cell, row in record.rows.items():
            if row.outcome.thinking_end == "budget" and unlimited_last(cell.response) == longest:
                by_budget, budget = self.tallies.setdefault(cell.rule, {}), unlimited_last(cell.thinking)
                forced, derailed = by_budget.get(budget, Tally(0, 0))
                by_budget[budget] = Tally(forced + 1, derailed + row.outcome.derailed)
        if self.closes.total() < CLOSES_TO_READ:
            self.closes += own_closes([record], marker)

    def total(self, label: str) -> Tally:
        return Tally(*map(sum, zip(*self.tallies[label].values(), strict=True)))

    def flagged(self, fewest: int = FEWEST) -> list[str]:
        """The rules under which many forced closes derail."""
        return [
            label
            for label, by_budget in self.tallies.items()
            if any(tally.many(fewest) for tally in (*by_budget.values(), self.total(label)))
        ]

    def caveat(self, label: str, rules: Mapping[str, Rule], settings: Mapping[str, Any]) -> str:
        """What is wrong under a flagged rule, and what to do. A bare table has neither rules nor settings."""
        forced, derailed = self.total(label)
        said = [
            f"Under the rule {label}, {derailed:,} of {forced:,} forced closes ({derailed / forced:.0%}) derailed: the "
            "model began a new turn or went on thinking. Those cells measure the injected sequence more than the "
            "budget."
        ]
        rivals = [other for other in self.tallies if self._does_better(other, label)]
        if rivals:
            best = min(rivals, key=lambda other: self.total(other).derailed / self.total(other).forced)
            said.append(f"Under {best}, {self.total(best).derailed:,} of {self.total(best).forced:,} derailed.")
        if label not in rules:
            said += [] if rivals else ["Try another sequence, with tl.Rule(..., inject=)."]
        elif not any(rules[other].kind == rules[label].kind for other in rivals):
            said += self._advice(rules[label], rules.values(), settings)
        return " ".join(said)

    def _does_better(self, other: str, label: str) -> bool:
        """Whether `other` was tried where `label` derails most, and holds up."""
        worst = max(self.tallies[label], key=lambda budget: self.tallies[label][budget].derailed)
        return worst in self.tallies[other] and other not in self.flagged() and not self.total(other).many(1)

    def _advice(self, rule: Rule, rules: Iterable[Rule], settings: Mapping[str, Any]) -> list[str]:
        model = settings["model"]
        marker = model["think_end"]
        if self.closes:
            [(own, _)] = self.closes.most_common(1)
            said = [f"The model itself closes its thinking with {own!r}."]
        else:
            own, said = f"\n{marker}\n\n", ["No trunk has closed by itself, so the model's own way is not known."]
        flags = ""
        if "inject" not in rule.mechanism.options:
            said.append(f"The {rule.kind} rule's server can inject nothing but the marker.")
            rule, flags = Rule("operator"), "--rules operator "
        if rule.mechanism.marker_last:
            own = own[: own.index(marker)] + marker
        tried = {injected_text(other, settings) for other in rules if other.kind == rule.kind}
        sequence = next((text for text in (own, QWEN_SENTENCE + own) if text not in tried), None)
        if sequence is None:
            return ["Try other sequences, with tl.Rule(..., inject=)."]
        if str(model.get("requests")).startswith("chat") and (ways := server_settings(rule.kind, sequence, model)):
            return [*said, f"Start the server so that it injects {sequence!r}, and sweep into a new folder.", *ways]
        options = rule.injecting(sequence).to_json()
        given = "".join(f", {name}={value!r}" for name, value in options.items() if name not in ("kind", "label"))
        call, flags = f"tl.Rule({rule.kind!r}{given})", flags + inject_flag(sequence)
        return [*said, f"Add {call} to the sweep's rules (or {flags}); its trunks are reused."]


def own_closes(records: Iterable[Record], marker: str | None) -> Counter[str]:
    """How the trunks that closed by themselves did so: the marker, with the white space before and after it."""
    closes: Counter[str] = Counter()
    for record in records:
        natural = (row for row in record.rows.values() if row.outcome.thinking_end == "natural")
        if marker and (row := max(natural, key=lambda row: row.outcome.total_tokens, default=None)):
            pieces, outcome = record.path(row.branch)[1], row.outcome
            before, _, rest = to_text(b"".join(pieces[: outcome.reply_at])).rpartition(marker)
            # A space before the first word belongs to that word's token, so only whole blank tokens are taken.
            blank = next((at for at in range(outcome.reply_at, len(pieces)) if pieces[at].strip()), len(pieces))
            after = "" if rest.strip() else rest + to_text(b"".join(pieces[outcome.reply_at : blank]))
            closes[before[len(before.rstrip()) :] + marker + after] += 1
    return closes
