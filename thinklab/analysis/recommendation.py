"""The cheapest cell that is safe to deploy, and its request."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinklab.analysis import advice
from thinklab.analysis.advice import note_html as note_html
from thinklab.analysis.candidates import Candidates, cell_notes
from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.choice import choose
from thinklab.analysis.price import GivenPrice, Price, checked_price, is_number
from thinklab.analysis.selection import LEAST_SAVING, Selection
from thinklab.analysis.source import RunView
from thinklab.errors import InputError
from thinklab.grading.metrics import ACCURACY


@dataclass(frozen=True, repr=False)
class Recommendation(advice.Advice):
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
        prompt_tokens: The tokens of its prompt, if the run knows them.
        cost: What one request costs, if a price was given. The prompt counts only with an input price.
        finding: What was measured, as one plain sentence.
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
    input_price: float | None = None  # Per million prompt tokens.
    prompt_tokens: float | None = None
    baseline_prompt_tokens: float | None = None
    in_words: str = ""  # The cell with its units.
    baseline_in_words: str = ""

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
    def prices(self) -> Price | None:
        return None if self.price is None else Price(self.price, self.input_price)

    @property
    def cost(self) -> float | None:
        return None if self.prices is None else self.prices.of(self.tokens, self.prompt_tokens)

    @property
    def baseline_cost(self) -> float | None:
        return None if self.prices is None else self.prices.of(self.baseline_tokens, self.baseline_prompt_tokens)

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
    def finding(self) -> str:
        """What was measured, as one plain sentence."""
        chosen = None if self.cell == self.baseline else self.in_words or self.description
        return advice.finding(self, self.metric, chosen, self.baseline_in_words or self.baseline_description)

    @property
    def findings(self) -> list[str]:
        """The finding, the evidence, the cost, the terms that these use, and the notes."""
        if not self.problems:
            return [*self.evidence]
        costs = advice.costing(self.prices, self.cost, None if self.cell == self.baseline else self.baseline_cost)
        return [self.finding, *self.evidence, *costs, advice.TERMS, *(() if self.pending else self.notes)]


def recommend_from(
    source: RunView,
    grid: SampleGrid,
    tolerance: float,
    *,
    price: GivenPrice | Price = None,
    rule: str | None = None,
    server: str | None = None,
) -> Recommendation:
    check_tolerance(tolerance)
    prices, candidates = checked_price(price), Candidates(source, grid, rule, server)
    deployment, selection = candidates.deployment, Selection(grid, candidates.places, prices)
    choice = choose(source, grid, selection, tolerance)
    index = choice.place
    cell = grid.cells[index]

    # The figures come from the samples that both cells have, so that they agree with the test.
    def paired(values: np.ndarray) -> float:
        return float(grid.mean(values + 0 * grid.at_baseline(values))[index])

    prompts = paired(grid.prompt_tokens), grid.mean(grid.at_baseline(grid.prompt_tokens))[index]
    prompt_tokens, baseline_prompt_tokens = (None if math.isnan(mean) else float(mean) for mean in prompts)

    notes = [*choice.notes, *candidates.left_out(), *baseline_notes(grid, selection)]
    notes += [*cell_notes(grid, index), *deployment.notes(cell)]

    return Recommendation(
        *cell[:3],
        certified=choice.certified,
        tolerance=float(tolerance),
        certifiable_tolerance=choice.least_tolerance,
        problems=int(selection.differences.count[index]),
        problems_needed=choice.problems_needed,
        accuracy=paired(grid.correct()),
        baseline_accuracy=float(selection.baseline_accuracy[index]),
        loss=0.0 - float(selection.differences.mean[index]),
        tokens=paired(grid.cost),
        baseline_tokens=float(selection.baseline_tokens[index]),
        price=prices.output if prices else None,
        **deployment.to_send(cell, measured=bool(selection.differences.count[index])),
        baseline=candidates.baseline,
        description=grid.describe(cell),
        baseline_description=grid.describe(candidates.baseline),
        notes=tuple(notes),
        caveats=tuple(source.caveats(grid)),
        server=deployment.server_name(cell),
        unfinished=bool(source.unfinished),
        evidence=choice.evidence,
        metric=grid.metric.name,
        setting=cell.setting,
        input_price=prices.input if prices else None,
        prompt_tokens=prompt_tokens,
        baseline_prompt_tokens=baseline_prompt_tokens,
        in_words=advice.in_words(grid, cell),
        baseline_in_words=advice.in_words(grid, candidates.baseline),
    )


def baseline_notes(grid: SampleGrid, selection: Selection) -> Iterator[str]:
    baseline = grid.baseline
    if baseline and baseline.size != (math.inf, math.inf):
        yield "The run has no unlimited cell (one with neither budget), so its largest cell is the baseline."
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


def check_tolerance(tolerance: float) -> None:
    if not (is_number(tolerance) and 0 <= tolerance < 1):
        raise InputError(
            f"tolerance is the accuracy that may be lost, from 0 to below 1 (0.02 is two points), not {tolerance!r}."
        )
