"""The HTML report: one file with no script, whose policy lets it fetch nothing. It alone has sample traces."""

import base64
import hashlib
import math
from collections.abc import Iterator
from itertools import chain, islice, takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from thinklab.analysis.cells import budget_label
from thinklab.analysis.decisions.advice import Recommendation
from thinklab.analysis.per_problem import turned_wrong
from thinklab.analysis.scores import Scores
from thinklab.views.explorer import passages
from thinklab.views.explorer.passages import Fragment
from thinklab.views.explorer.trace import SIGNS, cell_at, chip_label, read_output, read_problem
from thinklab.views.markup import one_line, render, template_text
from thinklab.views.report.document import Document, Figure
from thinklab.views.report.inputs import ReportedRun

_TAGS = {  # each style class, and its words
    "needs": "needs thinking",
    "lost": "lost by the cut",
    "turned": "{turned}",
    "leaked": "leaked",
    "derailed": "derailed",
    "looped": "looped",
    "wrong": "{wrong} at the baseline",
    "easy": "{right} at every thinking budget",
}
_EXAMPLES, _EXAMPLE_BYTES = 18, 3_000_000  # for all runs together
_MOST_CELLS, _FOLDED_CHARACTERS = 60, 450_000  # of one example
_PHONE_INCHES, _PHONE_PANEL_INCHES = 3.9, 3.0  # at which a chart's type and a study's can be read on a phone


def write(document: Document, path: Path) -> dict[Path, bytes]:
    # The page has no script: a part is shown while its `data-tabs` has the value of the checked radio button.
    tabs = (f'.example:has([value="{tab}"]:checked) [data-tabs~="{tab}"]' for tab in range(_MOST_CELLS + 2))
    css = Markup("").join(map(template_text, ["report.css", "trace.css", "example.css"]))
    css += Markup(",\n".join(tabs) + " { display: revert; }\n")
    css_hash = _base64(hashlib.sha256(css.encode()).digest())

    examples: dict[str, list[Markup]] = {}
    tags: dict[str, str] = {}
    for name, run in document.traces.items():
        room, examples[name] = _EXAMPLE_BYTES / len(document.traces), []
        for positions, tagged in islice(_chosen_samples(run), math.ceil(_EXAMPLES / len(document.traces))):
            words = {tag: run.scores.metric.worded(_TAGS[tag]) for tag in tagged}
            examples[name].append(_example(run, positions, words, sum(map(len, examples.values()))))
            tags |= words
            room -= len(examples[name][-1].encode())
            if room <= 0:
                break
    values: dict[str, Any] = {"css": css, "css_hash": css_hash, "examples": examples, "tags": tags}
    values["images"] = lambda figure: images(figure, large=figure is document.blocks(Figure)[0])
    return {path: render("report.html", document=document, **values).encode()}


def images(figure: Figure, *, large: bool = True) -> tuple[Markup, Markup | None, str]:
    """The image, another for a phone if it is `large`, and the caption."""
    small: dict[str, Any] = {"width": _PHONE_PANEL_INCHES, "columns": 1} if figure.panels else {"width": _PHONE_INCHES}
    narrow, caption = figure.image("svg", **small)
    return (_base64(figure.image("svg")[0]), _base64(narrow), caption) if large else (_base64(narrow), None, caption)


def _base64(data: bytes) -> Markup:
    return Markup(base64.b64encode(data).decode())


def _chosen_samples(run: ReportedRun) -> Iterator[tuple[np.ndarray, list[str]]]:
    """The rows and the tags of one sample of each problem, with the tags taking turns. The choice never varies."""
    scores, best = run.scores, run.best
    assert best is not None
    cells = {*scores.cells[:: math.ceil(len(scores.cells) / _MOST_CELLS)], best.cell, best.baseline}
    shown = scores.rows_where([cell in cells for cell in scores.cells])
    tags = _tagged_trunks(scores, best, shown)
    shuffled = np.random.default_rng(0).permutation(np.unique(scores.trunk[shown]))
    in_turn = chain.from_iterable(zip_longest(*(shuffled[tagged[shuffled]] for tagged in tags.values())))
    problem_of = np.zeros(scores.trunk.max() + 1, int)
    problem_of[scores.trunk] = scores.problem
    seen = set()
    for trunk in chain(in_turn, shuffled):
        if trunk is not None and problem_of[trunk] not in seen:
            seen.add(problem_of[trunk])
            yield np.flatnonzero(shown & (scores.trunk == trunk)), [tag for tag in tags if tags[tag][trunk]]


def _tagged_trunks(scores: Scores, best: Recommendation, shown: np.ndarray) -> dict[str, np.ndarray]:
    """For each tag, a mask over the trunks."""

    def has_any(rows: np.ndarray) -> np.ndarray:
        return np.bincount(scores.trunk, rows & shown) > 0

    right = scores.samples["correct"].to_numpy(bool)
    wrong = scores.graded & ~right
    line = best.baseline.rule, best.baseline.response_budget
    in_line = scores.rows_where([(cell.rule, cell.response_budget) == line for cell in scores.cells])
    solved, turned = has_any(right & scores.in_baseline), has_any(turned_wrong(scores).to_numpy())
    return {
        "needs": solved & has_any(wrong & in_line),
        "lost": solved & has_any(wrong & scores.rows_where([cell == best.cell for cell in scores.cells])),
        "turned": turned,
        **{name: has_any(scores.samples[name].to_numpy(bool)) for name in ("leaked", "derailed", "looped")},
        "wrong": has_any(wrong & scores.in_baseline),
        "easy": solved & ~turned & ~has_any(~right & in_line) & has_any(in_line & ~scores.in_baseline),
    }


def _example(run: ReportedRun, positions: np.ndarray, tags: dict[str, str], number: int) -> Markup:
    """One sample, with a tab for its output in each cell, and a line of tabs for each rule and response budget."""
    scores, best = run.scores, run.best
    assert best is not None
    cells = [cell_at(scores, position) for position in positions]
    has_response_budgets = any(cell.response_budget is not None for cell in scores.cells)
    tabs, outputs = [], []
    for cell, position, row in zip(cells, positions, scores.samples.iloc[positions].itertuples(), strict=True):
        parts = [scores.titles[cell.rule]] if len(scores.labels) > 1 else []
        if has_response_budgets:
            parts.append(f"response {budget_label(cell.response_budget)}")
        star = " ★" if cell == best.cell != best.baseline else ""
        line = ", ".join(parts) or ("thinking budget" if cell.setting is None else "setting")
        output = read_output(run.run, scores, position, row)
        tabs.append({"line": line, "label": chip_label(scores, cell) + star, "cell": cell, "output": output})
        outputs.append(passages.fold_output(output.spans))
    starts = list(shared_stretches({tab: output.start for tab, output in enumerate(outputs)}))
    folds = [*(pieces for _, pieces in starts), *(output.middle for output in outputs)]
    sizes, limit = list(map(passages.characters, folds)), _FOLDED_CHARACTERS
    while sum(min(size, limit) for size in sizes) > _FOLDED_CHARACTERS:  # The longest folds lose their middle.
        limit = limit * 9 // 10
    problem = read_problem(run.run, positions[0], run.shown_columns)
    return render(
        "example.html",
        shown=problem,
        preview=one_line(problem.problem.question[:1000], 200),
        scores=scores,
        tags=tags,
        tabs=tabs,
        number=number,
        opened=cells.index(best.cell) if best.cell in cells else 0,
        outputs=outputs,
        starts=starts,
        limit=limit,
        signs=SIGNS,
        passages=passages,
    )


def shared_stretches(texts: dict[int, list[Fragment]]) -> Iterator[tuple[list[int], list[Fragment]]]:
    """Walks the texts as a prefix tree, in reading order: each stretch once, with the keys of its texts."""
    by_first_piece: dict[Fragment, dict[int, list[Fragment]]] = {}
    for key, pieces in texts.items():
        if pieces:
            by_first_piece.setdefault(pieces[0], {})[key] = pieces
    for group in by_first_piece.values():
        columns = zip(*group.values(), strict=False)
        common = [column[0] for column in takewhile(lambda column: column.count(column[0]) == len(column), columns)]
        yield list(group), common
        yield from shared_stretches({key: pieces[len(common) :] for key, pieces in group.items()})
