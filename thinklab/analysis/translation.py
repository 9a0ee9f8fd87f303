"""A cell of one rule as a budget of a server that has another: the number that cuts at the same token."""

from __future__ import annotations

from typing import NamedTuple

from thinklab.budgets.dialect import Server
from thinklab.budgets.mechanisms import Inject
from thinklab.budgets.rules import Rule
from thinklab.chat.opening import Opening
from thinklab.runs.settings import ModelSettings, Settings


class Inexpressible(Exception):
    """No request to a server gives a cell. The message says why."""


class OtherEnding(Inexpressible):
    """The server cannot cut or close the thinking as the cell did, so the sweep has to be repeated for it."""


class Measured(NamedTuple):
    """What a cell did at its thinking budget."""

    rule: Rule
    counting: Inject
    thinking: int
    sequence: str | None  # all that it injected
    kept: int | None  # the thinking tokens of its cut rows, if those agree


class Translated(NamedTuple):
    rule: Rule
    thinking: int
    note: str


def translate(cell: Measured, server: Server, settings: Settings, opening: Opening | None) -> Translated:
    rule, model = Rule(server.default_rule), settings.model
    if (counting := rule.mechanism.as_injection) is None:
        raise Inexpressible(f"{server.title} has no thinking budget")
    marker, sequence = model.closing_marker, cell.sequence
    if sequence != marker:
        if sequence is None or not counting.can_inject(sequence, marker):
            raise OtherEnding(f"{server.title} cannot inject the sequence {sequence!r}. {own_rule(server)}")
        rule = rule.injecting(sequence)

    one_scans = cell.counting.scans != counting.scans
    if one_scans and _leaves_open(settings) and not (opening and opening.opened):
        raise OtherEnding(
            f"the prompts leave a {model.think_start} open, where only vLLM starts to count. {own_rule(server)}"
        )

    budget, verdict = _budget(cell, server, rule, counting, model, opening)
    if one_scans and sequence.startswith("\n") and budget <= 1:
        raise Inexpressible("the cut follows the thinking's first line break, which vLLM does not inject again")
    cases = [
        "the model writes EOS inside its thinking" * (cell.counting.limit_operator != counting.limit_operator),
        "it closes by itself exactly at the budget"
        * (cell.counting.limit_operator != counting.limit_operator and cell.sequence != model.closing_marker),
        "the cut falls inside a character" * (cell.counting.whole_characters != counting.whole_characters),
        f"a question or the thinking holds another {model.think_start}" * one_scans,
        "the cut follows a token with which the sequence begins" * (one_scans and sequence != marker),
    ]
    rest = f" The two also differ where {', or where '.join(filter(None, cases))}." if any(cases) else ""
    note = (
        f"The cell was measured under the {cell.rule.kind} rule, and {server.title} follows the {rule.kind} rule. "
        f"{verdict}{rest} {own_rule(server)}."
    )
    return Translated(rule, budget, note)


def _leaves_open(settings: Settings) -> bool:
    """Whether the texts that come with every question hold an opening marker that is not closed."""
    texts = settings.system, *(turn.get("content") for turn in settings.shots), settings.prompt
    text, model = "".join(str(each) for each in texts if each), settings.model
    return bool(model.think_start) and text.rfind(str(model.think_start)) > text.rfind(model.closing_marker)


def own_rule(server: Server) -> str:
    return (
        f"To measure the server's own rule, repeat the sweep with rules=[{server.default_rule!r}], which reuses the "
        "trunks"
    )


def _budget(
    cell: Measured, server: Server, rule: Rule, counting: Inject, model: ModelSettings, opening: Opening | None
) -> tuple[int, str]:
    """The server's budget, and how well that fits."""
    ours, thinking = cell.counting, cell.thinking
    has_sentence = ours.sentence_inside and cell.sequence != model.closing_marker
    counts = ours.counts_opener, ours.counts_prompt or cell.rule.count_prompt
    if not has_sentence and counts == (counting.counts_opener, counting.counts_prompt):
        return thinking, "Both count the same tokens."
    if opening is None:
        raise Inexpressible(
            "the run does not record how its prompts end, so the server's cut could be a token or two off. Repeat the "
            "call that made the run, which records that and generates nothing"
        )
    opener = opening.marker_tokens[0]
    kept = cell.kept if has_sentence else max(thinking + ours.offset(cell.rule, opening.state, opener), 0)
    if kept is None:
        raise Inexpressible(f"its stop sentence lies inside the budget, and no row shows where. {own_rule(server)}")
    if (budget := kept - counting.offset(rule, opening.state, opener)) < 0:
        raise Inexpressible(
            f"the cell cuts before {model.think_start} is written, and the server only after it. {own_rule(server)}"
        )
    assumed = not opening.opened and ours.counts_opener != counting.counts_opener
    return budget, (
        f"Its budget of {budget:,} cuts at the same token as the cell's {thinking:,}"
        + f" in every output that begins with {model.think_start}" * assumed
        + "."
    )
