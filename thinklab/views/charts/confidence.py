"""How sure the model was along its thinking, in right and in wrong samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from thinklab.analysis.cells import Cell
from thinklab.analysis.summary import counted
from thinklab.errors import InputError
from thinklab.runs.results import Results
from thinklab.views.charts import style, theme
from thinklab.views.charts.axis import token_axis
from thinklab.views.charts.subject import DEFAULT, Drawn, Subject, listed
from thinklab.views.probes import probes_along

MEASURES = {"logprob": "Log-probability (nats)", "entropy": "Entropy (nats)", "probes": "Probe's confidence"}
_BINS, _PROBE_BINS = 24, 8  # a sample has far fewer probes than tokens
_FEWEST_PROBLEMS, _MOST_SAMPLES = 3, 2000


def confidence(
    ax: Axes,
    subject: Subject,
    *,
    measure: str = "logprob",
    along: str = "tokens",
    rule: str | None = None,
    thinking: Any = DEFAULT,
    setting: Any = DEFAULT,
    response: Any = DEFAULT,
) -> Drawn:
    """The mean in each stretch of one cell's thinking, over the problems that reach it."""
    if measure not in MEASURES:
        raise InputError(f"measure is one of {listed(MEASURES)}, not {measure!r}.", "measure")
    if along not in ("tokens", "share"):
        raise InputError(f"along is 'tokens' or 'share', not {along!r}.", "along")
    if (run := subject.source.run) is None:
        raise InputError("The 'confidence' chart needs the run itself: a table of samples has no log-probabilities.")
    cell, inside, shown = subject.one_cell("confidence", rule, thinking, setting, response)
    rows, drawn = subject.grid.samples[inside], Drawn(shown=shown)
    if len(rows) > _MOST_SAMPLES:
        rows = rows.sample(_MOST_SAMPLES, random_state=0).sort_index()
        drawn.shown.append(f"{_MOST_SAMPLES:,} random samples")
    reach = 1.0 if along == "share" else max(float(rows["thinking_tokens"].quantile(0.98)), _BINS)
    points = pd.DataFrame(
        _binned(run, cell, rows, measure, along, reach), columns=["right", "problem", "bin", "x", "value"]
    )
    if points.empty:
        raise InputError(_why_none(run, measure, rows))

    colours, look = subject.coloured(theme.pair(), "two"), style.line_look(crowded=points["bin"].nunique() > 12)
    drawn.what = f"{MEASURES[measure]} along the thinking of {subject.metric.right} and {subject.metric.wrong} samples"
    thinned = banded = False
    for right, name, colour in (
        (True, subject.metric.right, colours[0]),
        (False, subject.metric.wrong, colours[1]),
    ):
        own = points[points["right"] == right]
        if own.empty:
            continue
        bins = own.groupby(["bin", "problem"]).mean().groupby("bin")
        count = bins.size()
        kept = count >= min(_FEWEST_PROBLEMS, count.max())
        x, mean = bins["x"].mean()[kept], bins["value"].mean()[kept]
        half = (bins["value"].sem() * stats.t.ppf(0.975, count - 1)).where(count >= _FEWEST_PROBLEMS)[kept]
        thinned, banded = thinned or not kept.all(), banded or bool(half.notna().any())
        [line] = ax.plot(x.to_numpy(), mean.to_numpy(), "o-" if right else "s-", color=colour, label=name, **look)
        ends = np.clip(
            [mean - half, mean + half], *{"logprob": (None, 0), "entropy": (0, None), "probes": (0, 1)}[measure]
        )
        ax.fill_between(x, *ends, color=colour, alpha=0.14, linewidth=0)
        drawn.entries.append((line, f"{name} ({counted(int((rows['correct'] == right).sum()), 'sample')})"))
    if along == "tokens":
        token_axis(ax, points["x"].to_numpy(), "linear")
    else:
        ax.xaxis.set_major_formatter(style.percent)
    ax.set_xlim(0, 1 if along == "share" else None)
    style.frame(ax, "Thinking so far (tokens)" if along == "tokens" else "Share of the thinking (%)", MEASURES[measure])
    drawn.method = "Each point is the mean of a stretch of thinking, over the problems that have values there."
    drawn.method += f" Stretches with fewer than {_FEWEST_PROBLEMS} problems are left out." * thinned
    if along == "tokens" and reach < rows["thinking_tokens"].max():
        drawn.method += f" The axis ends at {reach:,.0f} tokens, the 98th percentile of the lengths."
    drawn.method += " Bands are 95% t intervals." * banded
    return drawn


def _binned(
    run: Results, cell: Cell, rows: pd.DataFrame, measure: str, along: str, reach: float
) -> Iterator[tuple[bool, str, int, float, float]]:
    """Each sample's mean place and value in each stretch."""
    for row in rows.itertuples():
        places, values = _series(run, cell, row, measure)
        places = places / max(row.thinking_tokens, 1) if along == "share" else places
        known = np.isfinite(values) & (places <= reach)
        places, values = places[known], values[known]
        count = _PROBE_BINS if (measure, along) == ("probes", "share") else _BINS
        bins = np.minimum(places * count / reach, count - 1).astype(int)
        for each in np.unique(bins):
            yield bool(row.correct), row.problem_id, each, places[bins == each].mean(), values[bins == each].mean()


def _series(run: Results, cell: Cell, row: Any, measure: str) -> tuple[np.ndarray, np.ndarray]:
    record = run.record(row.problem_id, int(row.sample))
    if measure == "probes":
        probes = probes_along(run, record, cell)
        return np.array([each.position for each in probes], float), np.array([each.confidence for each in probes])
    stored = record.rows[cell]
    scores = np.array(record.scores(stored.branch) or [], float).reshape(-1, 2)
    scores = scores[np.isfinite(scores[:, 0])][: row.thinking_tokens]  # without what a rule injected
    return np.arange(1.0, len(scores) + 1), scores[:, int(measure == "entropy")]


def _why_none(run: Results, measure: str, rows: pd.DataFrame) -> str:
    if not rows["thinking_tokens"].any():
        return "This cell has no thinking to show. Choose another with rule= or thinking=."
    if measure == "probes":
        return "This cell has no probes with a confidence. Sweep with a tl.EarlyExit, and without direct=True."
    if not run.settings.get("logprobs"):
        probes = " measure='probes' shows the confidence of its probes." * bool(run.samples["probe_tokens"].any())
        return f"This run has no log-probabilities. Sweep with logprobs=True, into a new folder.{probes}"
    return "This run has no entropies, as its server gave none. Leave out measure= to see the log-probabilities."
