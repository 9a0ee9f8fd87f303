"""The progress bar. All times are simulated."""

import io
import itertools
import sys

import numpy as np
import pytest

from tests.sweeps.helpers import problems, sweep
from tests.sweeps.simulated import CPU, GPU, SERVER, judged, scenarios, simulate
from thinklab.sweeps import progress
from thinklab.sweeps.progress import Bar, Forecast, TimeLeft


@pytest.mark.parametrize(
    "name", ["one batch on a CPU", "slow start", "one trace in twelve loops", "resumed in the tail", "server"]
)
def test_the_time_left_is_near_the_truth_with_real_lengths(name):
    found = judged(scenarios()[name], range(2), looks=10)
    assert found["error"] < 1.6
    assert found["covered"] >= 0.65
    assert found["width"] < 5
    assert found["known"] > 0.5


@pytest.mark.parametrize("machine", [CPU, GPU, SERVER])
def test_a_slow_start_is_not_taken_for_the_pace(machine):
    lengths = np.random.default_rng(0).integers((150, 20), (260, 40), (10 * machine.rows, 2))
    _, work = simulate(lengths, machine, looks=0)
    moments, total = simulate(lengths, machine, start=5 * work, looks=60)
    told = [each for each in moments[:-1] if each.left]
    assert len(told) >= 6
    assert all(0.6 < each.left.likely / (total - each.seconds) < 1.6 for each in told)
    assert told[0].by_count > 10 * (total - told[0].seconds)


@pytest.mark.parametrize("steps", [None, 0.0])
def test_samples_that_need_no_work_give_no_wild_figure(steps):
    forecast = Forecast(1000)
    for number in range(500):
        forecast.begin(number)
        forecast.advance(0.01 * (number + 1), steps, 0, [number])
    left = forecast.time_left()
    assert left is None if steps == 0 else left.likely == pytest.approx(5, rel=0.2)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        ((0, 1, 4), "about 5 s left"),
        ((40, 70, 200), "40 s to 3 min left"),
        ((1400, 1490, 1600), "about 25 min left"),
        ((600, 1500, 3000), "10 to 50 min left"),
        ((2400, 5000, 9100), "40 min to 2.5 h left"),
        ((3e5, 4e5, 6e5), "3 to 7 days left"),
    ],
)
def test_a_wide_forecast_is_a_range(seconds, text):
    assert str(TimeLeft(*seconds)) == text


def test_a_day_takes_few_lines_of_a_log_and_is_never_silent_for_long(capsys):
    now = 0
    with Bar(86_400, "problems", shown=True, remark=lambda: f"at {now}", clock=lambda: now) as bar:
        for now in range(1, 86_401):
            bar.count(now)
    log = capsys.readouterr().err
    times = [0, *(int(line.split()[-1]) for line in log.splitlines())]
    assert "\r" not in log
    assert len(times) < 120
    assert (times[1], max(np.diff(times))) == (30, 900)
    assert log.endswith("86,400/86,400 problems in 24:00:00, at 86400\n")


def test_a_terminal_gets_one_line_that_is_redrawn(monkeypatch, tmp_path):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    sweep(tmp_path, progress=True)
    assert terminal.getvalue().count("\n") == 1
    last = terminal.getvalue().rpartition("\r")[2]
    assert last.startswith("100%|")
    assert "6/6 problems" in last


@pytest.mark.parametrize("direct", [False, True])
def test_a_real_sweep_and_its_extension_feed_the_forecast(monkeypatch, tmp_path, capsys, direct):
    ticks = itertools.count(step=20)
    monkeypatch.setattr(progress, "Bar", lambda *given, **named: Bar(*given, **named, clock=lambda: next(ticks)))
    for thinking in ([4], [2, 4, None]):
        sweep(tmp_path, data=problems(40), thinking=thinking, response=None, direct=direct, progress=True)
        *lines, last = capsys.readouterr().err.splitlines()
        assert any(line.endswith(" s left") for line in lines)
        assert last.startswith("40/40 problems")
