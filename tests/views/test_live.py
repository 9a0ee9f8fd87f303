"""What a notebook is sent while a sweep runs, and when it fails. test_jupyterlab.py shows it in a browser."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import thinklab as tl
from tests.sweeps.instant import instant, numbered
from thinklab.errors import InputError
from thinklab.sweeps import progress
from thinklab.sweeps.sources import base
from thinklab.views import live

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
pytest.importorskip("IPython")


@pytest.fixture
def sent(monkeypatch):
    """The HTML of each drawing, and the points behind the last."""
    drawings, points = type("Drawings", (list,), {})(), live.Tally.points

    def kept(tally):
        drawings.points = points(tally)
        return drawings.points

    monkeypatch.setattr("thinklab.api.in_notebook", lambda: True)
    monkeypatch.setattr(live, "_kernel_id", lambda: "0")
    monkeypatch.setattr(live.Tally, "points", kept)
    monkeypatch.setattr("IPython.display.display", lambda bundle, **_: drawings.append(bundle["text/html"]))
    return drawings


def model():
    """Every fifth problem thinks long, and is the only kind that needs to."""
    return instant(
        lambda problem: (12 if problem % 5 else 300, 2),
        lambda problem, thought, seed: thought > 200 if problem % 5 == 0 else seed % 4 > 0,
        stride=4,
        rows=200,
    )


def circles(html):
    svg = base64.b64decode(re.search(r"base64,([^\"]+)", html)[1])
    return len(ElementTree.fromstring(svg).findall(".//{*}circle"))


def assert_as_in_the_summary(points, run):
    summary = run.summary()[["problems", "total_tokens", "accuracy", "ci_low", "ci_high"]]
    np.testing.assert_allclose([point[1:] for point in points], summary[summary["problems"] > 0], rtol=1e-6)


def test_small_budgets_count_while_long_trunks_run_and_short_trunks_wait(sent, tmp_path, monkeypatch):
    for module, name in [(base, "KEEP_SECONDS"), (live, "_FEWEST_SECONDS"), (progress, "_REDRAW_SECONDS")]:
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(live, "_SHARE", 1e9)
    stopped, grid = model(), {"thinking": [0, 20, None], "out": tmp_path}
    stopped.fails_at = 14
    with pytest.raises(KeyboardInterrupt):
        tl.sweep(stopped, numbered(40), **grid)
    run = tl.load_run(tmp_path)
    *cut, unlimited = run.summary().itertuples()
    assert [cell.problems for cell in cut] == [40, 40]
    assert (unlimited.problems + unlimited.waiting, unlimited.problems < 10) == (32, True)
    assert_as_in_the_summary(sent.points, run)
    assert circles(sent[-2]) == circles(sent[-1]) == 2
    assert ("<script" in sent[-2], "<script" in sent[-1], "stopped" in sent[-1]) == (True, False, True)

    monkeypatch.setattr(base, "KEEP_SECONDS", 15)
    monkeypatch.setattr(live, "_FEWEST_SECONDS", 15)
    for words in ("40/40 problems", "Nothing was left"):
        run = tl.sweep(model(), numbered(40), **grid)
        assert_as_in_the_summary(sent.points, run)
        assert (circles(sent[-1]), words in sent[-1]) == (3, True)


@pytest.mark.parametrize(
    "options",
    [
        {"thinking": [0, 8, None], "until": 0.3, "samples": 2},
        {"thinking": [None], "response": [1, None], "grader": lambda reply, answer: 0.5},
        {"thinking": [0, None], "samples": 2, "rules": [tl.Rule("operator", label="<b id=x>&"), "off"]},
    ],
    ids=["rounds", "responses and partial credit", "rules"],
)
def test_the_last_drawing_has_the_runs_figures(options, sent, tmp_path):
    run = tl.sweep(model(), numbered(40), out=tmp_path, **options)
    assert_as_in_the_summary(sent.points, run)
    assert circles(sent[-1]) == len(run.summary())
    assert "<b id=x>" not in sent[-1]


def test_a_notebook_shows_our_error_and_an_interrupt_without_a_traceback(tmp_path):
    stopped = model()
    stopped.fails_at = 2
    with pytest.raises(KeyboardInterrupt) as interrupt:
        tl.sweep(stopped, numbered(2), out=tmp_path, progress=False)
    saved = f"What was done is saved in {tmp_path}; the same call goes on from there."
    assert interrupt.value._render_traceback_() == ["KeyboardInterrupt", saved]
    with pytest.raises(InputError) as error:
        tl.sweep(stopped, numbered(2), samples=0)
    assert error.value._render_traceback_() == ["InputError: samples must be at least 1, not 0"]
