"""Rules that do not do to the model what they are meant to, seen in a running sweep or in a table of samples.

A forced close has derailed if the model then began a new turn, reopened its thinking or closed it again. And a model
may think although its prompt has turned the thinking off.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from thinklab.core.cell import unlimited_last
from thinklab.core.completion import padding_around
from thinklab.core.diagnostic import Diagnostic
from thinklab.notes import Note
from thinklab.remote.servers.base import shell_word
from thinklab.remote.servers.registry import server_settings
from thinklab.rules.base import Rule, rule_spelled, rule_titles
from thinklab.rules.injection import QWEN_SENTENCE
from thinklab.runs.index import ShardIndex
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import Record
from thinklab.runs.settings import RunSettings

CLOSES_TO_READ = 32  # samples that show well enough how a model closes its thinking
_MANY = 0.2  # the share of faulty outputs that is worth a note
_FEWEST, _FEWEST_EARLY = 3, 8  # and their number, at the final look and before it
_TRY_OTHERS = "Try other sequences, with tl.Rule(..., inject=)."


# Samples by rule, thinking budget and fault. A fault under any response budget counts, since a small one may hide it.
Counts = Counter[tuple[str, float, bool]]


class Tally(NamedTuple):
    outputs: int
    faulty: int

    @classmethod
    def of(cls, counts: Counts, label: str, budgets: Iterable[float]) -> "Tally":
        pairs = [(counts[label, budget, False], counts[label, budget, True]) for budget in budgets]
        return cls(sum(map(sum, pairs)), sum(faulty for _, faulty in pairs))

    def many(self, fewest: int = 1) -> bool:
        return self.faulty >= max(fewest, _MANY * self.outputs)


def sample_notes(
    samples: pd.DataFrame,
    rules: Mapping[str, Rule] | None = None,
    settings: RunSettings | None = None,
    closes: Counter[str] | None = None,
) -> list[Note]:
    """The notes on a table of samples. With the run's rules, settings and `own_closes`, they also say what to do."""
    notes: dict[str, Note] = {}
    if "derailed" in samples and samples["derailed"].any():
        is_forced = _is_forced(samples["thinking_end"], samples["response_tokens"])
        budgets = samples["thinking_budget"][is_forced].to_numpy(float, na_value=math.inf)
        forced = _count(samples, is_forced, budgets, ["derailed"])
        notes |= _derailments(forced, _FEWEST, rules or {}, settings or RunSettings(), closes or Counter())
    if {"thinking_end", "leaked", "reopened"} <= set(samples):
        off = _count(samples, samples["thinking_end"] == "off", math.inf, ["leaked", "reopened"])
        notes |= _thinking_while_off(off, _FEWEST, rules or {})
    return list(notes.values())


def natural_closes(records: Iterable[Record], marker: str | None) -> Counter[str]:
    """How the trunks that closed by themselves did so: the marker, with the white space before and after it."""
    closes: Counter[str] = Counter()
    for record in records:
        rows = [row for row in record.rows.values() if row.outcome.thinking_end == "natural"]
        if marker and rows:
            row = max(rows, key=lambda row: row.outcome.total_tokens)
            before, after = padding_around(record.path(row.branch)[1], row.outcome.reply_at, marker)
            closes[before + marker + after] += 1
    return closes


class RuleFaults(Diagnostic[Record]):
    """The same notes while a sweep runs."""

    def __init__(self, manifest: Manifest, index: ShardIndex) -> None:
        super().__init__()
        self._rules, self._settings, self._index = manifest.rules, manifest.settings, index
        self._forced, self._off, self._closes = Counts(), Counts(), Counter[str]()
        self._last_was_faulty = False

    def add(self, sample: Record) -> None:
        forced, off = defaultdict[tuple[str, float], bool](bool), defaultdict[tuple[str, float], bool](bool)
        for cell, row in sample.rows.items():
            outcome = row.outcome
            if _is_forced(outcome.thinking_end, outcome.response_tokens):
                forced[cell.rule, unlimited_last(cell.thinking_budget)] |= outcome.derailed
            elif outcome.thinking_end == "off":
                off[cell.rule, math.inf] |= outcome.leaked or outcome.reopened
        self._forced.update((*key, faulty) for key, faulty in forced.items())
        self._off.update((*key, faulty) for key, faulty in off.items())
        self._last_was_faulty = any(forced.values()) or any(off.values())
        is_whole = not any(branch.start for branch in sample.branches)
        if is_whole and self._closes.total() < CLOSES_TO_READ:
            self._closes += natural_closes([sample], self._settings.model.think_end)

    def notes(self, *, final: bool) -> dict[str, Note]:
        if not (final or self._last_was_faulty):
            return {}
        fewest = _FEWEST if final else _FEWEST_EARLY
        has_derailed = any(faulty for *_, faulty in self._forced)
        closes = self._closes or (self._stored_closes if has_derailed else Counter())
        notes = _derailments(self._forced, fewest, self._rules, self._settings, closes)
        return notes | _thinking_while_off(self._off, fewest, self._rules)

    @cached_property
    def _stored_closes(self) -> Counter[str]:
        """Where a run is extended, the trunks are among what is stored."""
        return natural_closes(
            map(self._index.record, self._index.keys[:CLOSES_TO_READ]), self._settings.model.think_end
        )


def _titles(labels: Collection[str], rules: Mapping[str, Rule]) -> dict[str, str]:
    """A bare table has no rules, but its labels may spell them."""
    known = rules.values() or filter(None, map(rule_spelled, labels))
    return {label: label for label in labels} | rule_titles(known)


def _thinking_while_off(counts: Counts, fewest: int, rules: Mapping[str, Rule]) -> dict[str, Note]:
    """Where nothing thinks, no budget applies, so all `counts` are under the unlimited one."""
    tallies = {label: Tally.of(counts, label, [math.inf]) for label, *_ in counts}
    titles = _titles(tallies, rules)
    return {
        label: Note(
            "thought_while_off",
            f"Under the rule “{titles[label]}”, {tally.faulty:,} of {tally.outputs:,} outputs "
            f"({tally.faulty / tally.outputs:.0%}) hold a thinking marker, though the thinking was turned off. The "
            "model may have thought all the same, so those cells do not show how it does without thinking.",
        )
        for label, tally in tallies.items()
        if tally.many(fewest)
    }


def _derailments(
    counts: Counts, fewest: int, rules: Mapping[str, Rule], settings: RunSettings, closes: Counter[str]
) -> dict[str, Note]:
    """A note for each rule that derails at any one budget, or over all."""
    labels, budgets = dict.fromkeys(label for label, *_ in counts), sorted({budget for _, budget, _ in counts})
    groups = [budgets, *([budget] for budget in budgets)]
    derailing = [label for label in labels if any(Tally.of(counts, label, group).many(fewest) for group in groups)]
    notes, titles = {}, _titles(labels, rules)
    for label in derailing:
        bad = [budget for budget in budgets if Tally.of(counts, label, [budget]).many()]
        forced, derailed = Tally.of(counts, label, bad)
        text = (
            f"Under the rule “{titles[label]}”, at thinking {_list_budgets(bad)}, {derailed:,} of {forced:,} forced "
            f"closes ({derailed / forced:.0%}) derailed: the model began a new turn or went on thinking. Those cells "
            "measure the injected sequence more than the budget."
        )
        others = {other: Tally.of(counts, other, bad) for other in labels if other not in derailing}
        sound = {other: tally for other, tally in others.items() if tally.outputs and not tally.many()}
        remedy, commands = [], list[str]()
        if sound:
            best = min(sound, key=lambda other: sound[other].faulty / sound[other].outputs)
            remedy.append(f"Under “{titles[best]}”, {sound[best].faulty:,} of {sound[best].outputs:,} derailed.")
        if label in rules and not any(rules[other].kind == rules[label].kind for other in sound):
            advice, commands = _advice(rules[label], rules.values(), settings, closes)
            remedy.append(advice)
        notes[label] = Note("derailed", text, " ".join(remedy) or _TRY_OTHERS, commands)
    return notes


def _advice(rule: Rule, rules: Iterable[Rule], settings: RunSettings, closes: Counter[str]) -> tuple[str, list[str]]:
    """What to inject in place of the rule's sequence, and the commands that do so."""
    model, flags = settings.model, ""
    if closes or model.own_padding:
        closing = closes.most_common(1)[0][0] if closes else model.closing_marker.join(model.own_padding)
        advice = f"The model itself closes its thinking with {closing!r}."
    else:
        closing = model.format.lead or model.closing_marker.join(model.format.padding)
        advice = "No trunk has closed by itself, so the model's own way is not known."
    if "inject" not in rule.options:
        advice += f" The {rule.kind} rule's server can inject nothing but the marker."
        if model.by_chat:
            return advice, []
        rule, flags = Rule("operator"), "--rules operator "
    if rule.counting and rule.counting.marker_last:
        closing = closing.partition(model.closing_marker)[0] + model.closing_marker

    tried = {settings.injected_text(other) for other in rules if other.kind == rule.kind}
    sequence = closing
    if sequence in tried:
        sequence = QWEN_SENTENCE + closing
        advice += f" The run already injects {closing!r}, so try a sentence before it."
    if sequence in tried:
        return _TRY_OTHERS, []

    if model.by_chat and (commands := server_settings(rule.kind, sequence, model.think_start, model.name)):
        advice += " Start the server with this setting, connect with this option, and sweep into a new folder:"
        return advice, [*commands, f"think_truncate_prompt={sequence!r}"]
    options = rule.injecting(sequence).to_json()
    arguments = "".join(f", {name}={value!r}" for name, value in options.items() if name not in ("kind", "label"))
    advice += " Run the same sweep with this rule added to its rules, or with this flag:"
    return advice, [f"tl.Rule({rule.kind!r}{arguments})", f"{flags}--inject {shell_word(sequence)}"]


def _count(samples: pd.DataFrame, chosen: pd.Series, budgets: Any, faults: list[str]) -> Counts:
    """The `chosen` rows of a table, under these `budgets`. One is faulty if any of the columns `faults` is true."""
    if not chosen.any():
        return Counts()
    names = [name for name in ("problem_id", "sample", "question_hash") if name in samples]
    rows, keys = samples.loc[chosen, ["rule", *names, *faults]].assign(budget=budgets), ["rule", "budget", *names]
    faulty = rows.groupby(keys, sort=False, dropna=False, observed=True).any().any(axis=1)
    return Counts(faulty.groupby([*keys[:2], faulty.to_numpy()], sort=False, observed=True).size().to_dict())


def _is_forced(thinking_end: Any, response_tokens: Any) -> Any:
    """For one output, or for columns. An EOS in the thinking has a response only if a rule closed it there."""
    return (thinking_end == "budget") | ((thinking_end == "eos") & (response_tokens > 0))


def _list_budgets(budgets: list[float]) -> str:
    *others, last = ("unlimited" if budget == math.inf else f"{budget:.0f}" for budget in budgets)
    return f"{', '.join(others)} and {last}" if others else last
