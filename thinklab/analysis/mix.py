"""A recommendation with a cell for each category of problem."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from thinklab.analysis import advice
from thinklab.analysis.candidates import Candidates, cell_notes
from thinklab.analysis.cells import By, Cell, SampleGrid
from thinklab.analysis.deployment import Deployment
from thinklab.analysis.intervals import ALPHA, group_mean
from thinklab.analysis.mix_choice import choose_mix
from thinklab.analysis.mix_search import MixSearch
from thinklab.analysis.price import GivenPrice, Price, expense, money
from thinklab.analysis.recommendation import Recommendation, baseline_notes, recommend_from
from thinklab.analysis.selection import Selection
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted, in_percent
from thinklab.errors import InputError
from thinklab.runs.record import FIRST_ANSWER
from thinklab.runs.results import OUTCOMES

_SHOWN = 12  # categories that get a sentence each


class Category(NamedTuple):
    """One category's cell. Its figures have no guarantee of their own, and are NaN if none of its problems counts."""

    name: str
    cell: Cell
    in_words: str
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
    cost: float | None
    baseline_cost: float | None


@dataclass(frozen=True, repr=False)
class MixRecommendation(advice.Advice):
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
        caveats: What must be said beside these figures.
    """

    by: tuple[str, ...]
    categories: dict[Any, Category]
    single: Recommendation
    certified: bool
    problems: int
    tokens_saved_over_single: float
    cost_saved_over_single: float | None
    server: str | None
    evidence: tuple[str, ...]
    notes: tuple[str, ...]
    table: pd.DataFrame

    @property
    def requests(self) -> dict[Any, dict[str, Any] | None]:
        return {key: category.request for key, category in self.categories.items()}

    @property
    def cells(self) -> dict[Any, Cell]:
        return {key: category.cell for key, category in self.categories.items()}

    @property
    def tolerance(self) -> float:
        return self.single.tolerance

    @property
    def caveats(self) -> tuple[str, ...]:
        return self.single.caveats

    @property
    def accuracy(self) -> float:
        return self._blend("accuracy")

    @property
    def baseline_accuracy(self) -> float:
        return self._blend("baseline_accuracy")

    @property
    def loss(self) -> float:
        return self.baseline_accuracy - self.accuracy

    @property
    def tokens(self) -> float:
        return self._blend("tokens")

    @property
    def baseline_tokens(self) -> float:
        return self._blend("baseline_tokens")

    @property
    def tokens_saved(self) -> float:
        return self.baseline_tokens - self.tokens

    @property
    def cost(self) -> float | None:
        return self._blend("cost") if self.single.prices else None

    @property
    def baseline_cost(self) -> float | None:
        return self._blend("baseline_cost") if self.single.prices else None

    @property
    def pending(self) -> bool:
        """Whether an unfinished run has nothing to advise yet."""
        return self.single.unfinished and not self._cuts

    @property
    def single_is_better(self) -> bool:
        """It can be, since the search for one cell has all the problems and all the error rate to itself."""
        return self._dearer and self.single.certified >= self.certified

    @property
    def headline(self) -> str:
        name = self._name
        if self.pending:
            return "No recommendation yet"
        if self.single_is_better:
            return f"A budget for each {name} does not pay here: one for all does better, with {self.single.in_words}"
        if not self._cuts:
            return f"No cut to recommend: keep {self.single.baseline_in_words} for every {name}"
        what = self._in_words if self._varies else f"{self._in_words} for every {name}"
        return f"{'Recommended' if self.certified else 'Best estimate, not certified'}: {what}"

    @property
    def finding(self) -> str:
        """What was measured, as one plain sentence."""
        chosen = self._in_words if self._cuts else None
        return advice.finding(self, self.single.metric, chosen, self.single.baseline_in_words)

    @property
    def findings(self) -> list[str]:
        """The finding, the evidence, the cost, the gain over one budget, each category, the terms and the notes."""
        if not self.problems:
            return [*self.evidence]
        costs = advice.costing(self.single.prices, self.cost, self.baseline_cost if self._cuts else None)
        details = () if self.pending else (self._against_single(), *self._each_category())
        return [self.finding, *self.evidence, *costs, *details, advice.TERMS, *(() if self.pending else self.notes)]

    @property
    def labelled_requests(self) -> dict[str, Any]:
        """Each different request once, under a heading that names its categories."""
        sharing: dict[Cell, list[Category]] = {}
        for category in () if self.pending else self.categories.values():
            sharing.setdefault(category.cell, []).append(category)
        return {
            f"Request for {'; '.join(each.name for each in own)}" if self._varies else "Request": own[0].request
            for own in sharing.values()
            if own[0].request is not None
        }

    @property
    def _name(self) -> str:
        return " and ".join(self.by)

    @property
    def _in_words(self) -> str:
        return f"a budget for each {self._name}" if self._varies else next(iter(self.categories.values())).in_words

    @property
    def _dearer(self) -> bool:
        """Than one cell for all."""
        by_cost = self.cost_saved_over_single
        return (self.tokens_saved_over_single if by_cost is None else by_cost) < 0

    @property
    def _varies(self) -> bool:
        return len(set(self.cells.values())) > 1

    @property
    def _cuts(self) -> bool:
        return set(self.cells.values()) != {self.single.baseline}

    def _blend(self, name: str) -> float:
        parts = [each.share * getattr(each, name) for each in self.categories.values() if each.problems]
        # Rounded, so that 45 of 48 is not shown as 93.7% here and as 93.8% in the summary.
        return float(f"{sum(parts):.14g}") if parts else np.nan

    def _against_single(self) -> str:
        single, saved = self.single, self.tokens_saved_over_single
        if set(self.cells.values()) == {single.cell}:
            return (
                f"On these problems, a budget for each {self._name} could not be shown to save more than one for all."
            )
        standing = "" if single.cell == single.baseline else f", which is {'not ' * (not single.certified)}certified"
        said = f"The best single choice for all problems is {single.in_words}{standing}. Against that"
        amount = f"{abs(saved):,.0f} tokens a request ({in_percent(abs(saved) / max(self.tokens + saved, 1))})"
        said += f", this saves {amount}" if saved >= 0 else f", this takes {amount} more"
        if self.cost_saved_over_single is not None:
            said += f", and 1,000 requests cost {money(1000 * abs(self.cost_saved_over_single))} "
            said += "more" if self._dearer else "less"
        return said + "." + " A mix needs more problems, so ask again without by=." * self.single_is_better

    def _each_category(self) -> Iterator[str]:
        listed = [each for each in self.categories.values() if each.problems] if self._varies else []
        for each in listed[:_SHOWN]:
            yield (
                f"For {each.name} ({counted(each.problems, 'problem')}): {each.in_words}. That takes "
                f"{each.tokens:,.0f} tokens a request, with an {self.single.metric} of {each.accuracy:.1%} "
                f"(baseline: {each.baseline_tokens:,.0f} tokens and {each.baseline_accuracy:.1%})."
            )
        if listed[_SHOWN:]:
            yield f"The other {len(listed) - _SHOWN:,} are in the table of categories."


def recommend_mix(
    source: RunView,
    by: By,
    tolerance: float,
    *,
    price: GivenPrice | Price = None,
    rule: str | None = None,
    server: str | None = None,
) -> MixRecommendation:
    grid = source.grid()
    single = recommend_from(source, grid, tolerance, price=price, rule=rule, server=server)
    keys, category = _categories(grid, source.grid(by), by)
    candidates, prices = Candidates(source, grid, rule, server), single.prices
    search = MixSearch(grid, category, expense(grid, prices), candidates.places)
    selection = Selection(grid, candidates.places, prices, ALPHA / 2)
    families = _families(source, grid, candidates)
    order, family = search.order([cells for _, cells in families], selection.chains, tolerance)
    choice = choose_mix(source, grid, search, selection, order, single)
    deployment = families[family][0] if len(set(choice.mix)) > 1 else candidates.deployment

    figures = _Figures(grid, search, prices)
    own, others = figures.of(choice.mix), figures.of(np.full(len(keys), grid.cells.index(single.cell)))
    saved = {name: float((own["share"] * (others[name] - own[name])).sum()) for name in ("tokens", "cost")}
    values = keys.astype(object).where(keys.notna(), None).itertuples(index=False, name=None)
    categories = {}
    for value, index, row in zip(values, choice.mix, own.to_dict("records"), strict=True):
        cell = grid.cells[index]
        name = ", ".join(f"{column} = {_text(part)}" for column, part in zip(keys, value, strict=True))
        sent = deployment.to_send(cell, measured=bool(search.problems))
        numbers = row if prices else row | {"cost": None, "baseline_cost": None}
        categories[_key(value)] = Category(name, cell, advice.in_words(grid, cell), **sent, **numbers)

    used = list(dict.fromkeys(choice.mix.tolist()))
    notes = [*choice.notes, *candidates.left_out(), *baseline_notes(grid, selection)]
    notes += [f"For {grid.describe(grid.cells[i])}: {note}" for i in used for note in cell_notes(grid, i)]
    notes += [note for index in used for note in deployment.notes(grid.cells[index])]
    return MixRecommendation(
        by=tuple(keys),
        categories=categories,
        single=single,
        certified=choice.certified,
        problems=search.problems,
        tokens_saved_over_single=saved["tokens"],
        cost_saved_over_single=saved["cost"] if prices else None,
        server=deployment.server_name(grid.cells[used[0]]),
        evidence=choice.evidence,
        notes=tuple(dict.fromkeys(notes)),
        table=_table(grid, keys, choice.mix, own if prices else own.drop(columns=["cost", "baseline_cost"])),
    )


def _categories(grid: SampleGrid, split: SampleGrid, by: By) -> tuple[pd.DataFrame, np.ndarray]:
    """The categories' values, and each sample's code among them."""
    if not split.by or set(split.by) != ({by} if isinstance(by, str) else set(by or ())):
        raise InputError("by= names a column of the dataset, such as 'level', and not a part of the cell.", "by")
    parts = split.keys[split.by].astype(str).groupby(split.by, dropna=False, sort=False).ngroup().to_numpy()
    category = np.zeros(grid.trunk.max() + 1, int)
    category[grid.trunk] = of_rows = parts[split.group]
    if {*OUTCOMES, FIRST_ANSWER, "sample", "seed"} & set(split.by) or (category[grid.trunk] != of_rows).any():
        raise InputError(
            f"by={' and '.join(map(repr, split.by))} depends on the cell, the sample or the output, and a request "
            "must be chosen before those are known. Give a column of the dataset.",
            "by",
        )
    keys = pd.DataFrame(split.keys[split.by]).iloc[np.unique(parts, return_index=True)[1]]
    return keys.reset_index(drop=True), category


def _families(source: RunView, grid: SampleGrid, candidates: Candidates) -> list[tuple[Deployment, list[int]]]:
    """The sets of cells that one server can give. Most servers are started with the sequence that they inject."""
    deployment, cells = candidates.deployment, [grid.cells[index] for index in candidates.places]
    servers = {server.name: server for cell in (*cells, candidates.baseline) if (server := deployment.server(cell))}
    families = []
    for name in servers or [None]:
        own = Deployment(source, grid, name) if len(servers) > 1 else deployment
        if own is not deployment and not own.can_express(candidates.baseline):
            continue
        usable = [index for index in candidates.places if own is deployment or own.can_express(grid.cells[index])]
        needs = {index: own.started_with(grid.cells[index]) for index in usable}
        for sequence in dict.fromkeys(filter(None, needs.values())) or [None]:
            families.append((own, [index for index in usable if needs[index] in (None, sequence)]))
    return families or [(deployment, [])]


class _Figures:
    """Each category's means under a mix. Each problem counts once, so their blend is the mean over the problems."""

    def __init__(self, grid: SampleGrid, search: MixSearch, price: Price | None) -> None:
        rows = {"accuracy": grid.correct(), "tokens": grid.cost, "cost": price.of_rows(grid) if price else grid.cost}
        self._tables = {name: search.by_sample(values)[search.samples] for name, values in rows.items()}
        self._search = search

    def of(self, mix: np.ndarray) -> pd.DataFrame:
        search = self._search
        category, count = search.category, search.categories
        pairs = np.unique(category * max(search.problems, 1) + search.problem) // max(search.problems, 1)
        columns = {
            "problems": np.bincount(pairs, minlength=count),
            "share": np.bincount(category, search.weight, count) / max(search.problems, 1),
        }
        for name, table in self._tables.items():
            own, baseline = table[np.arange(len(table)), mix[category]], table[:, search.baseline]
            weight = np.where(np.isnan(own), np.nan, search.weight)
            for head, values in ((name, own), (f"baseline_{name}", baseline)):
                columns[head] = group_mean(values * weight, category, count) / group_mean(weight, category, count)
        return pd.DataFrame(columns)


def _table(grid: SampleGrid, keys: pd.DataFrame, mix: np.ndarray, figures: pd.DataFrame) -> pd.DataFrame:
    metric = grid.metric.name
    figures = figures.rename(columns={"accuracy": metric, "baseline_accuracy": f"baseline_{metric}"})
    keys = keys.rename(columns={name: f"by_{name}" for name in figures})
    return grid.labelled(pd.concat([keys, grid.keys.iloc[mix].reset_index(drop=True), figures], axis=1), mix)


def _key(value: tuple[Any, ...]) -> Any:
    parts = tuple(part if isinstance(part, Hashable) else str(part) for part in value)
    return parts if len(parts) > 1 else parts[0]


def _text(value: Any) -> str:
    return "missing" if value is None else str(value)
