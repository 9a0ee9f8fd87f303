"""The cheapest cell that is safe to deploy, and its request."""

from __future__ import annotations

import html
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any

from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.choice import choose
from thinklab.analysis.deployment import Deployment
from thinklab.analysis.selection import LEAST_SAVING, Selection
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted, in_percent, wrap
from thinklab.errors import InputError
from thinklab.grading.metrics import ACCURACY, METRICS
from thinklab.runs.notes import text_and_commands


@dataclass(frozen=True, repr=False)
class Recommendation:
    """A cell to deploy, with the evidence for it. Accuracies are fractions, and tokens are means for one request.

    Attributes:
        rule: The cell's rule.
        thinking_budget: Its thinking budget. None is unlimited.
        response_budget: Its response budget.
        setting: Its setting, such as a level of effort, if its rule has any.
        request: The request fields that deploy it.
        prompt: For a cell of `Prompted`, the user's message to send with that request, with the budget filled in.
            Put each question in the place of `{question}`.
        system: The same for a system message.
        inject: What is injected at the budget, if anything.
        certified: Whether its loss is shown to be within the tolerance. If not, it is only the best estimate, or the
            baseline where no cut looks safe.
        certifiable_tolerance: The smallest tolerance that would certify it or, for the baseline, any cut.
        problems_needed: About how many problems would certify a cut at the tolerance asked for.
        loss: The baseline's accuracy minus the cell's, on the same samples.
        tokens_saved: The baseline's tokens minus the cell's.
        server: The server that `request` is for, by its name in `tl.connect`.
        metric: "accuracy", or "agreement" if that is what `accuracy`, `baseline_accuracy` and `loss` measure.
        caveats: What must be said beside these figures.
    """

    rule: str
    thinking_budget: int | None
    response_budget: int | None
    certified: bool
    tolerance: float
    certifiable_tolerance: float | None
    problems: int
    problems_needed: int | None
    accuracy: float
    baseline_accuracy: float
    loss: float
    tokens: float
    baseline_tokens: float
    price: float | None  # Per million generated tokens.
    request: dict[str, Any] | None
    baseline: Cell
    description: str
    baseline_description: str
    notes: tuple[str, ...]
    caveats: tuple[str, ...]
    inject: str | None = None
    server: str | None = None
    unfinished: bool = False  # The run is partial, or has ungraded rows.
    evidence: tuple[str, ...] = ()  # Why the cell is or is not certified.
    metric: str = ACCURACY.name
    setting: str | None = None
    prompt: str | None = None
    system: str | None = None

    @property
    def cell(self) -> Cell:
        return Cell(self.rule, self.thinking_budget, self.response_budget, self.setting)

    @property
    def tokens_saved(self) -> float:
        return self.baseline_tokens - self.tokens

    @property
    def share_saved(self) -> float:
        return self.tokens_saved / self.baseline_tokens if self.baseline_tokens else 0.0

    @property
    def cost(self) -> float | None:
        return None if self.price is None else self.tokens * self.price / 1e6

    @property
    def baseline_cost(self) -> float | None:
        return None if self.price is None else self.baseline_tokens * self.price / 1e6

    @property
    def pending(self) -> bool:
        """Whether an unfinished run has nothing to advise yet."""
        return self.unfinished and self.cell == self.baseline

    @property
    def headline(self) -> str:
        if self.pending:
            return "No recommendation yet"
        if self.cell == self.baseline:
            return f"No cut to recommend: keep {self.description}"
        return f"{'Recommended' if self.certified else 'Best estimate, not certified'}: {self.description}"

    @property
    def findings(self) -> list[str]:
        """The evidence, as sentences."""
        if not self.problems:
            return [*self.evidence]
        scores = f"{METRICS[self.metric].scores} {self.accuracy:.1%}"
        cost = None if self.cost is None else f"1,000 requests cost {_money(1000 * self.cost)}"
        if self.cell == self.baseline:
            problems = counted(self.problems, "problem")
            who = f"The baseline ({self.description})" if self.unfinished else "It"
            first = f"{who} {scores} on {problems} with {self.tokens:,.0f} tokens a request."
            return [first, *self.evidence, *([f"{cost}."] if cost else []), *(() if self.pending else self.notes)]
        digits = int(self.baseline_tokens - self.tokens < 2)
        first = (
            f"It uses {self.tokens:,.{digits}f} tokens a request instead of {self.baseline_tokens:,.{digits}f}, "
            f"a saving of {in_percent(self.share_saved)}, and {scores} "
            f"against {self.baseline_accuracy:.1%} for the baseline ({self.baseline_description})."
        )
        costs = [] if self.baseline_cost is None else [f"{cost} instead of {_money(1000 * self.baseline_cost)}."]
        return [first, *self.evidence, *costs, *self.notes]

    def __repr__(self) -> str:
        request = (
            "" if self.request is None or self.pending else "\nRequest: " + json.dumps(self.request, ensure_ascii=False)
        )
        caveats = "\n" + wrap(f"Note: {caveat}" for caveat in self.caveats) if self.caveats else ""
        return wrap([self.headline, *self.findings]) + request + caveats

    def _repr_html_(self) -> str:
        parts = [f"<p><strong>{html.escape(self.headline)}</strong></p><ul>"]
        parts += [*(f"<li>{note_html(line)}</li>" for line in self.findings), "</ul>"]
        if self.request is not None and not self.pending:
            parts.append(f"<pre>{html.escape(json.dumps(self.request, indent=2, ensure_ascii=False))}</pre>")
        parts += [f"<p><em>{note_html(caveat)}</em></p>" for caveat in self.caveats]
        # The classes keep Jupyter from typesetting a label's dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:48em">{"".join(parts)}</div>'


def recommend(
    run: Any, tolerance: float = 0.02, *, price: float | None = None, rule: str | None = None, server: str | None = None
) -> Recommendation:
    """`run.recommend()` for a run or a table of samples. A table gives no request.

    Args:
        run: A run, or its table of samples.
        tolerance: The accuracy that the recommended cell may lose. The default, 0.02, is two points.
        price: The cost of a million generated tokens.
        rule: Choose among this rule's cells only, which needs fewer problems.
        server: The server to deploy on, as in `run.recommend`.

    Example:
        thinklab.analysis.recommend(run.samples, tolerance=0.05)
    """
    source = RunView(run)
    return recommend_from(source, source.grid(), tolerance, price=price, rule=rule, server=server)


def recommend_from(
    source: RunView,
    grid: SampleGrid,
    tolerance: float,
    *,
    price: float | None = None,
    rule: str | None = None,
    server: str | None = None,
) -> Recommendation:
    check_tolerance(tolerance)
    if price is not None and not (_is_number(price) and 0 <= price < math.inf):
        raise InputError(f"price is the cost of a million generated tokens, 0 or more, not {price!r}.")
    if grid.baseline is None:
        raise InputError("This run has no finished samples yet. Run the same sweep again to continue it.")
    if rule is not None and rule not in grid.mechanisms:
        raise InputError(f"This run has no rule {rule!r}. It has {', '.join(map(repr, grid.mechanisms))}.")

    wanted = [index for index, cell in enumerate(grid.cells) if rule in (None, cell.rule)]
    deployment = Deployment(source, grid, server)
    # A user's own function has no request, but one who asks for it by name can run it.
    by_name = rule is not None and server is None and grid.exits(rule)
    candidates = [index for index in wanted if by_name or deployment.can_express(grid.cells[index])]
    selection = Selection(grid, candidates)
    choice = choose(source, grid, selection, tolerance)
    index = choice.place
    cell = grid.cells[index]

    # The figures come from the samples that both cells have, so that they agree with the test.
    baseline_accuracy = float(selection.baseline_accuracy[index])
    baseline_tokens = float(selection.baseline_tokens[index])
    loss = 0.0 - float(selection.differences.mean[index])

    notes = list(choice.notes)
    if left_out := [i for i in wanted if i not in candidates and grid.cells[i] != grid.baseline]:
        labels = ", ".join(dict.fromkeys(grid.cells[i].rule for i in left_out))
        thinking = (grid.cells[i] for i in left_out if grid.thinks(grid.cells[i].rule))  # off has a note of its own
        why = "".join(f": {reason}" for reason in islice(filter(None, map(deployment.obstacle, thinking)), 1))
        cells = counted(len(left_out), "cell")
        notes.append(f"The choice leaves out {cells} that no request can express (rule {labels}){why}.")
    if grid.baseline.size != (math.inf, math.inf):
        notes.append("The run has no unlimited cell (one with neither budget), so its largest cell is the baseline.")
    notes += [*_dial_notes(grid, selection, index), *deployment.notes(cell)]
    wording = deployment.wording(cell)

    return Recommendation(
        *cell[:3],
        certified=choice.certified,
        tolerance=float(tolerance),
        certifiable_tolerance=choice.least_tolerance,
        problems=int(selection.differences.count[index]),
        problems_needed=choice.problems_needed,
        accuracy=max(baseline_accuracy - loss, 0.0),
        baseline_accuracy=baseline_accuracy,
        loss=loss,
        tokens=baseline_tokens - float(selection.saved[index]),
        baseline_tokens=baseline_tokens,
        price=None if price is None else float(price),
        request=deployment.request(cell) if selection.differences.count[index] else None,
        baseline=grid.baseline,
        description=grid.describe(cell),
        baseline_description=grid.describe(grid.baseline),
        notes=tuple(notes),
        caveats=tuple(source.caveats(grid)),
        inject=deployment.injected(cell),
        server=target.name if (target := deployment.server(cell)) else None,
        unfinished=bool(source.unfinished),
        evidence=choice.evidence,
        metric=grid.metric.name,
        setting=cell.setting,
        prompt=wording.prompt,
        system=wording.system,
    )


def _dial_notes(grid: SampleGrid, selection: Selection, index: int) -> Iterator[str]:
    cell, baseline = grid.cells[index], grid.baseline
    if probes := grid.mean(grid.probe_tokens)[index]:
        yield f"Its tokens include the {probes:,.0f} that its probes decode, on average."
    if baseline and grid.exits(baseline.rule):
        yield (
            "The baseline is itself an early exit, so the loss against full thinking is not known. Add the rule "
            "'operator' at unlimited thinking."
        )
    elif baseline and baseline.setting is not None:
        yield "The run has no unlimited cell of the ordinary prompt, so its highest level is the baseline."
        levels = (i for i, each in enumerate(grid.cells) if each[:3] == baseline[:3])
        if costlier := [i for i in levels if -selection.saved[i] > LEAST_SAVING * selection.baseline_tokens[i]]:
            yield (
                f"But {grid.describe(grid.cells[min(costlier, key=selection.saved.__getitem__)])} uses more tokens. "
                "Levels with other names than the usual ones must be listed from the least effort to the most."
            )
    if grid.mechanisms[cell.rule].rewords and cell.thinking_budget is not None:
        share = grid.mean(grid.numbers("thinking_tokens") > cell.thinking_budget)[index]
        overran = f": {in_percent(share)} of the outputs thought for longer" if share > 0 else ""
        yield f"The prompt states this budget, and nothing enforces it{overran}."


def note_html(note: str) -> str:
    text, commands = text_and_commands(note)
    code = '<code style="display:block;white-space:pre-wrap;font-style:normal;user-select:all">{}</code>'.format
    return html.escape(text) + "".join(code(html.escape(command)) for command in commands)


def check_tolerance(tolerance: float) -> None:
    if not (_is_number(tolerance) and 0 <= tolerance < 1):
        raise InputError(
            f"tolerance is the accuracy that may be lost, from 0 to below 1 (0.02 is two points), not {tolerance!r}."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"
