"""What a dry run expects, against what the sweep then takes."""

import json

import numpy as np
import pytest

import thinklab as tl
from tests.shared_data import shared
from tests.sweeps.instant import instant, numbered
from thinklab.runs.manifest import Pace
from thinklab.sweeps.progress import Expected, Forecast

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
GRID = {"thinking": [0, 20, 60, None], "progress": False}


def varied(**options):
    """Any ten problems in a row have the same lengths."""
    return instant(lambda problem: (5 + 12 * (problem % 10), 4 + problem % 5), **options)


def expected_and_taken(out, model, data, **options):
    planned, before = tl.sweep(model, data, out=out, dry_run=True, **GRID | options), model.generated
    tl.sweep(model, data, out=out, **GRID | options)
    return planned, model.generated - before


def test_without_rows_it_says_how_to_run_a_pilot(tmp_path):
    planned = tl.sweep(varied(), numbered(50), out=tmp_path, dry_run=True, **GRID)
    assert planned.expected_tokens is planned.expected_seconds is planned.expected_tokens_range is None
    assert "limit=30" in repr(planned)


@pytest.mark.parametrize(
    ("pilot", "more"),
    [
        ({}, {"samples": 2}),
        ({}, {"thinking": [10, 40]}),
        ({}, {"rules": ["operator", "qwen", "truncate"]}),
        ({}, {"response": [2, 5]}),
        ({"thinking": [None]}, {}),
        ({"rules": ["operator", "off"]}, {"rules": ["operator", "off"]}),
    ],
    ids=str,
)
def test_a_pilot_tells_of_more_problems_and_of_other_cells(pilot, more, tmp_path):
    model = varied()
    tl.sweep(model, numbered(10), out=tmp_path, **GRID | pilot)
    planned, taken = expected_and_taken(tmp_path, model, numbered(30), **more)
    assert planned.expected_tokens == pytest.approx(taken, rel=0.06)
    assert planned.expected_tokens_range[0] < taken < planned.expected_tokens_range[1] < planned.max_generated_tokens
    assert planned.expected_seconds_range[0] < planned.expected_seconds < planned.expected_seconds_range[1]
    assert "going by 10 stored problems" in repr(planned)
    assert "pilot" not in repr(planned)


@pytest.mark.parametrize("unknown", [{"thinking": [20, None]}, {"thinking": [20], "rules": ["operator", "off"]}])
def test_rows_that_end_sooner_or_have_another_prompt_tell_nothing(unknown, tmp_path):
    tl.sweep(varied(), numbered(10), out=tmp_path, **GRID | {"thinking": [20]})
    assert tl.sweep(varied(), numbered(20), out=tmp_path, dry_run=True, **unknown).expected_tokens is None


def test_the_short_outputs_of_a_stopped_sweep_do_not_pass_for_all(tmp_path):
    model, data = instant(lambda problem: (20 + 380 * (problem % 2), 2), stride=20, rows=200), numbered(200)
    model.fails_at = 10
    with pytest.raises(KeyboardInterrupt):
        tl.sweep(model, data, thinking=[None], out=tmp_path, progress=False)
    assert len(tl.load_run(tmp_path).samples) >= 100
    assert tl.sweep(model, data, thinking=[None], out=tmp_path, dry_run=True).problems_seen < 10


def test_another_machines_speed_is_not_used(tmp_path, monkeypatch):
    tl.sweep(varied(), numbered(10), out=tmp_path, **GRID)
    monkeypatch.setattr("os.cpu_count", lambda: 999)
    planned = tl.sweep(varied(), numbered(20), out=tmp_path, dry_run=True, **GRID)
    assert planned.expected_tokens
    assert planned.expected_seconds is None


def test_thirty_problems_tell_of_real_lengths(tmp_path):
    lengths = json.loads(shared("math500_lengths.json").read_text())
    model, grid = instant(lengths.__getitem__), {"thinking": [0, 512, 2048, None]}
    tl.sweep(model, numbered(30), out=tmp_path, **GRID | grid)
    planned, taken = expected_and_taken(tmp_path, model, numbered(len(lengths)), **grid)
    assert planned.expected_tokens == pytest.approx(taken, rel=0.3)


def test_the_bar_begins_with_the_dry_runs_time_and_then_goes_by_what_it_sees():
    planned = Expected(np.array([8000, 10_000, 15_000]), 5, Pace("", 500, 0.01, 0.0))
    forecast = Forecast(100, expected=planned)
    assert forecast.time_left() == planned.time_left()
    assert forecast.time_left().likely == pytest.approx(100)
    elsewhere = Forecast(100, expected=planned._replace(pace=None))
    elsewhere.advance(2.0, 10, 1000, [])
    assert elsewhere.time_left().likely == pytest.approx(18)
    for number in range(10):
        forecast.begin(number)
        forecast.advance(10.0 * (number + 1), 100, 100, [number])
    assert forecast.time_left().likely == pytest.approx(900)


@pytest.mark.parametrize(("problems", "trusted"), [(2, False), (3, True)])
def test_the_bar_soon_leaves_an_estimate_that_rests_on_one_or_two_problems(problems, trusted):
    planned = Expected(np.array([2000, 10_000, 200_000]), problems, Pace("", 500, 0.01, 0.0))
    forecast = Forecast(100, expected=planned)
    for number in range(100):
        forecast.begin(number)
    forecast.advance(10.0, 10, 1000, range(3))
    left = forecast.time_left()
    assert (left.high > 100 * left.low) == trusted


def test_the_bar_has_a_time_from_its_first_line(tmp_path, monkeypatch):
    tl.sweep(varied(), numbered(10), out=tmp_path, **GRID)
    lines = []
    monkeypatch.setattr("thinklab.sweeps.progress.Bar.count", lambda bar, _: lines.append(bar._text()))
    tl.sweep(varied(stride=1), numbered(20), out=tmp_path, **GRID | {"progress": True})
    assert lines[0].endswith(" s left")
