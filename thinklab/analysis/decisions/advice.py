"""The results of the decisions, and how they are shown."""

import html
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from thinklab.analysis.decisions.offers import Offer
from thinklab.analysis.price import Price
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import in_percent, money, prefixed, printable, prose_and_commands, wrap
from thinklab.core.cell import Cell
from thinklab.notes import Note, exact_json


class Instructions(NamedTuple):
    """For one server: each request under its heading, and what else only that server needs."""

    title: str
    requests: dict[str, Any]
    notes: list[Note]


@dataclass(frozen=True, repr=False, kw_only=True)
class Advice:
    """A decision in words, for a terminal or a notebook: first the answer, and then how to deploy it."""

    headline: str
    finding: str = ""  # what was measured, in a sentence that can stand alone
    lead: str = ""  # the same to follow the headline, whose choice it does not repeat
    evidence: tuple[str, ...]  # how sure that is, and what it costs
    notes: tuple[Note, ...] = ()  # on the choice, and on how to deploy it on its `server`
    caveats: tuple[Note, ...]  # on the run
    offers: dict[str, Offer] = field(default_factory=dict)
    in_general: tuple[Note, ...] = ()  # for a server that has no offer

    @property
    def findings(self) -> list[str]:
        return [line for line in (self.finding, *self.evidence, *self.notes) if line]

    @property
    def general_notes(self) -> list[Note]:
        """Those that hold whatever the server."""
        particular = {note for each in self.instructions for note in each.notes}
        return [note for note in (*self.in_general, *self.notes) if note not in particular and note.code != "server"]

    @property
    def instructions(self) -> list[Instructions]:
        offers = self.offers.values()
        return [
            Instructions(
                offer.title,
                {f"Request for {offer.title}{self._scope(cell)}": request for cell, request in offer.requests.items()},
                [note for note in offer.notes if not all(note in other.notes for other in offers)],
            )
            for offer in offers
        ]

    def _scope(self, cell: Cell) -> str:
        """The end of a request's heading."""
        return ""

    @property
    def answer_text(self) -> str:
        caveats = (prefixed("Note", caveat) for caveat in self.caveats)
        return wrap([self.headline, self.lead or self.finding, *self.evidence, *caveats])

    @property
    def deployment_text(self) -> str:
        parts = [wrap(self.general_notes)]
        for _, requests, notes in self.instructions:
            lines = [f"{printable(heading)}: {exact_json(request)}" for heading, request in requests.items()]
            parts.append("\n".join(filter(None, [*lines, wrap(notes)])))
        return "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return f"{self.answer_text}\n\n{self.deployment_text}".rstrip()

    def html(self, chart: str = "") -> str:
        """With the HTML of a chart between the answer and the requests. Only the first server is unfolded."""
        parts = [f'<p style="font-size:1.2em"><strong>{html.escape(self.headline)}</strong></p>']
        parts += [_paragraph(line) for line in (self.lead or self.finding, *self.evidence) if line]
        parts += [_paragraph(caveat, "border-left:3px solid #e69f00;padding-left:.6em") for caveat in self.caveats]
        parts += [chart, *map(_paragraph, self.general_notes)]
        for place, (title, requests, notes) in enumerate(self.instructions):
            commands = [Note("request", f"{name}:", commands=[exact_json(each)]) for name, each in requests.items()]
            parts.append(f'<details{"" if place else " open"}><summary style="display:list-item;cursor:pointer">')
            parts += [f"<b>{html.escape(title)}</b></summary>", *map(_paragraph, [*commands, *notes]), "</details>"]
        # The classes keep Jupyter from typesetting a label's dollar signs.
        style = "max-width:48em;overflow-wrap:anywhere"
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'

    def _repr_html_(self) -> str:
        return self.html()


@dataclass(frozen=True, repr=False, kw_only=True)
class CellAdvice(Advice):
    """The advice to deploy one cell."""

    rule: str
    thinking_budget: int | None
    response_budget: int | None
    setting: str | None
    request: dict[str, Any] | None
    prompt: str | None
    system: str | None
    inject: str | None
    server: str | None

    @property
    def cell(self) -> Cell:
        return Cell(self.rule, self.thinking_budget, self.response_budget, self.setting)


@dataclass(frozen=True, repr=False, kw_only=True)
class Proposal(Advice):
    """What one cell for all problems and a mix of cells have in common: their figures beside the baseline's."""

    tolerance: float
    certified: bool
    pending: bool  # The run is unfinished, and has no cut to advise yet.
    metric: str
    problems: int
    accuracy: float
    baseline_accuracy: float
    loss: float
    tokens: float
    baseline_tokens: float
    cost: float | None = None
    baseline_cost: float | None = None

    @property
    def tokens_saved(self) -> float:
        return self.baseline_tokens - self.tokens

    @property
    def share_saved(self) -> float:
        return self.tokens_saved / self.baseline_tokens if self.baseline_tokens else 0.0


@dataclass(frozen=True, repr=False, kw_only=True)
class Recommendation(Proposal, CellAdvice):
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
        samples_needed: About how many samples of each of the same problems would do instead. With one sample so
            far, that is the best case.
        loss: The baseline's accuracy minus the cell's, on the same samples.
        tokens_saved: The baseline's tokens minus the cell's.
        prompt_tokens: The tokens of its prompt, if the run knows them.
        cost: What one request costs, if a price was given. The prompt counts only with an input price.
        finding: What was measured, as one plain sentence.
        server: The server that `request` is for, by its name in `tl.connect`.
        offers: By that name, the `request` and the `notes` of each server that can deploy the cell. If you named a
            server, or swept through one, it has only that.
        metric: "accuracy", or "agreement" if that is what `accuracy`, `baseline_accuracy` and `loss` measure.
        caveats: What must be said beside these figures.
    """

    in_words: str
    baseline: Cell
    certifiable_tolerance: float | None
    problems_needed: int | None
    samples_needed: int | None
    prompt_tokens: float | None

    def marks(self, scores: Scores) -> list[bool]:
        """For each group of these scores, whether it is the recommended cell."""
        return [cell == self.cell for cell in scores.cells]


class Category(NamedTuple):
    """One category's cell. Its figures have no guarantee of their own, and are NaN if none of its problems counts."""

    name: str
    cell: Cell
    request: dict[str, Any] | None
    prompt: str | None
    system: str | None
    inject: str | None
    problems: int
    share: float
    accuracy: float
    baseline_accuracy: float
    tokens: float
    baseline_tokens: float
    cost: float | None = None
    baseline_cost: float | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class MixRecommendation(Proposal):
    """A cell for each category. Its figures and its guarantee are for all problems together, in the run's proportions.

    Attributes:
        by: The columns that make the categories.
        requests: The request fields for each category, by its value. With several columns that is a tuple.
        categories: By the same keys, each one's `cell`, `request`, `prompt`, `system`, `inject` and figures.
        table: The cells and figures as a table, with a row for each category.
        certified: Whether the loss of the whole mix is shown to be within the tolerance.
        loss: The baseline's accuracy minus that of the mix.
        tokens: The mean tokens of a request.
        cost: The blended cost of a request, if a price was given.
        single: The recommendation of one cell for all problems.
        tokens_saved_over_single: Its tokens minus those of the mix.
        cost_saved_over_single: The same for the cost.
        single_is_better: Whether that one cell is the better advice, as it may be with few problems.
        server: The server that all the requests are for.
        offers: As in a `Recommendation`, with `requests` by cell.
        caveats: What must be said beside these figures.
    """

    by: tuple[str, ...]
    categories: dict[Any, Category]
    table: pd.DataFrame
    single: Recommendation
    tokens_saved_over_single: float
    cost_saved_over_single: float | None
    single_is_better: bool
    server: str | None

    @property
    def requests(self) -> dict[Any, dict[str, Any] | None]:
        return {key: category.request for key, category in self.categories.items()}

    @property
    def cells(self) -> dict[Any, Cell]:
        return {key: category.cell for key, category in self.categories.items()}

    def _scope(self, cell: Cell) -> str:
        names = [category.name for category in self.categories.values() if category.cell == cell]
        return "" if len(names) == len(self.categories) else f", {'; '.join(names)}"

    def marks(self, scores: Scores) -> list[bool]:
        """For each group of these scores, whether it is recommended. They are unsplit, or split as the mix is."""
        if not scores.by:
            return [set(self.cells.values()) == {cell} for cell in scores.cells]
        cells = self.cells
        keys = category_keys(scores.keys[scores.by])
        return [cells.get(key) == cell for key, cell in zip(keys, scores.cells, strict=True)]


def category_keys(values: pd.DataFrame) -> Iterator[Any]:
    """Each row's key in `MixRecommendation.categories`."""
    for row in values.astype(object).where(values.notna(), None).itertuples(index=False, name=None):
        parts = tuple(part if isinstance(part, Hashable) else str(part) for part in row)
        yield parts if len(parts) > 1 else parts[0]


def measured(scores: Scores, choice: str, tokens: float, accuracy: float, baseline_tokens: float = 0.0) -> str:
    """A sentence without its end: what was measured with a `choice` in words, if any, and what it saves."""
    start = f"With {choice}, the model" if choice else "The model"
    amount = f"{tokens:,.0f} tokens a request on average"
    if baseline_tokens > tokens:
        amount += f" instead of {baseline_tokens:,.0f} (a saving of {in_percent(1 - tokens / baseline_tokens)})"
    if scores.diagnostics.has_partial_credit:
        return f"{start} generates {amount}, and its mean score is {accuracy:.1%}"
    outcome = "agree with another, unlimited answer" if scores.metric.needs_references else "are right"
    return f"{start} generates {amount}, and {accuracy:.1%} of its answers {outcome}"


def cost_lines(price: Price | None, cost: float | None, baseline_cost: float | None = None) -> list[str]:
    """One sentence, or none without a price."""
    if price is None or cost is None or math.isnan(cost):
        return []
    largest = 1000 * max(cost, baseline_cost or 0)
    text = f"1,000 requests cost {money(1000 * cost, largest)} {price.currency}"
    if baseline_cost is not None and baseline_cost != cost:
        text += f" instead of {money(1000 * baseline_cost, largest)} {price.currency}"
    return [f"{text}, at {price.in_words}."]


def _paragraph(note: str, style: str = "") -> str:
    prose, commands = prose_and_commands(note)
    block = "display:block;white-space:pre-wrap;user-select:all"
    code = "".join(f'<code style="{block}">{html.escape(line)}</code>' for line in commands)
    return f'<p style="margin:.4em 0;{style}">{html.escape(prose)}{code}</p>'
