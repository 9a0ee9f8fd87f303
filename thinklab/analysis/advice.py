"""How advice is put to a reader who has never seen thinklab, in a terminal and in a notebook."""

from __future__ import annotations

import html
from typing import Any

from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.price import Price, money
from thinklab.analysis.summary import counted, in_percent, printable, wrap
from thinklab.grading.metrics import METRICS
from thinklab.runs.notes import exact_json, text_and_commands

TERMS = (
    "Thinking is what the model writes before its response, and a token is a word or a piece of one. A fall from 86% "
    "to 84% is 2 percentage points."
)


def in_words(grid: SampleGrid, cell: Cell) -> str:
    """A cell with its units, to follow "with"."""
    mechanism, budget = grid.mechanisms[cell.rule], cell.thinking_budget
    parts = []
    if not mechanism.thinks:
        parts.append("thinking turned off")
    elif grid.exits(cell.rule):
        parts.append(f"thinking stopped once the answer has settled (early exit {cell.rule} {cell.setting})")
    elif cell.setting is not None:
        parts.append(f"{cell.rule} set to {cell.setting}")
    if budget is not None and mechanism.rewords:
        parts.append(f"a prompt that states a thinking budget of {_tokens(budget)}")
    elif budget is not None and mechanism.cuts_output:
        parts.append(f"the whole output cut off after {_tokens(budget)}")
    elif budget is not None:
        parts.append(f"thinking limited to {_tokens(budget)}")
    parts = parts or ["unlimited thinking"]
    if cell.response_budget is not None:
        parts.append(f"the response limited to {_tokens(cell.response_budget)}")
    named = mechanism.thinks and cell.setting is None and len(grid.thinking_rules) > 1
    acts = budget is not None or mechanism.default_waits > 0
    return " and ".join(parts) + f" by the rule {cell.rule}" * (named and acts)


def _tokens(count: int) -> str:
    return counted(count, "token")


def measured(chosen: str, metric: str, tokens: float, share: float, instead: float | None = None) -> str:
    """A sentence without its end. `instead` is the baseline's tokens, where the saving is to be said."""
    digits = int(instead is not None and abs(instead - tokens) < 2)
    amount = f"{tokens:,.{digits}f} tokens a request on average"
    if instead is not None:
        saved = 1 - tokens / instead if instead else 0
        change = f"a saving of {in_percent(saved)}" if saved >= 0 else f"{in_percent(-saved)} more"
        amount += f" instead of {instead:,.{digits}f} ({change})"
    passes = "agree with another, unlimited answer" if METRICS[metric].needs_references else "are right"
    return f"With {chosen}, the model generates {amount}, and {share:.1%} of its answers {passes}"


def finding(of: Any, metric: str, chosen: str | None, baseline: str) -> str:
    """What was measured of a recommendation or a mix. `chosen` is None if it keeps the baseline."""
    if not of.problems:
        return " ".join(of.evidence)
    if chosen is None:
        said = measured(f"{baseline} (the baseline)", metric, of.tokens, of.accuracy)
        return f"{said} on {counted(of.problems, 'problem')}."
    said = measured(chosen, metric, of.tokens, of.accuracy, of.baseline_tokens)
    return f"{said}, against {of.baseline_accuracy:.1%} with {baseline} (the baseline)."


def costing(price: Price | None, cost: float | None, instead: float | None = None) -> list[str]:
    if price is None or cost is None:
        return []
    other = "" if instead is None else f" instead of {money(1000 * instead)}"
    return [f"1,000 requests cost {money(1000 * cost)}{other}, at {price.in_words}."]


class Advice:
    """Shows its `headline`, `findings`, `labelled_requests` and `caveats`, in a terminal and in a notebook."""

    @property
    def labelled_requests(self) -> dict[str, Any]:
        """Each request to send, under its heading."""
        request = None if getattr(self, "pending", False) else getattr(self, "request", None)
        return {} if request is None else {"Request": request}

    def __repr__(self: Any) -> str:
        lines = [wrap([self.headline, *self.findings])]
        for name, request in self.labelled_requests.items():
            lines.append(f"{printable(name)}: {exact_json(request)}")
        return "\n".join(filter(None, [*lines, wrap(f"Note: {caveat}" for caveat in self.caveats)]))

    def _repr_html_(self: Any) -> str:
        parts = [f"<p><strong>{html.escape(self.headline)}</strong></p><ul>"]
        parts += [*(f"<li>{note_html(line)}</li>" for line in self.findings), "</ul>"]
        for name, request in (requests := self.labelled_requests).items():
            text = exact_json(request, indent=None if len(requests) > 1 else 2)
            parts.append(f'<p>{html.escape(name)}:</p><pre style="white-space:pre-wrap">{html.escape(text)}</pre>')
        parts += [f"<p><em>{note_html(caveat)}</em></p>" for caveat in self.caveats]
        # The classes keep Jupyter from typesetting a label's dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:48em">{"".join(parts)}</div>'


def note_html(note: str) -> str:
    text, commands = text_and_commands(note)
    code = '<code style="display:block;white-space:pre-wrap;font-style:normal;user-select:all">{}</code>'.format
    return html.escape(text) + "".join(code(html.escape(command)) for command in commands)
