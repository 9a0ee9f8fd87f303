"""Sweeps that stop once their answer is clear."""

import json
import random

import pandas as pd
import pytest

import thinklab as tl
from tests.sweeps.instant import instant, numbered
from thinklab.analysis import recommend
from thinklab.cli import main
from thinklab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
DATA = numbered(600)


def knee(problem, thought, seed):
    """Eight tokens of thinking are enough, but for a few problems."""
    draw = random.Random(problem).random()
    return draw < (0.8 if thought == 20 else 0.78 if thought >= 8 else 0.2)


def model(is_right=knee):
    return instant(lambda _: (20, 2), is_right, stride=8)


def sweep(out, model, data=DATA, **options):
    options = {"thinking": [0, 8, 16, None], "until": 0.1, "progress": False} | options
    return tl.sweep(model, data, out=out, **options)


def problems_by_budget(run):
    return run.summary()["problems"].tolist()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("stopped"), model())


def test_it_certifies_the_cheapest_safe_cell_on_the_first_problems_of_a_whole_sweep(stopped, tmp_path):
    whole = sweep(tmp_path, model(), until=None)
    advice, (ruled_out, taken, *_) = stopped.recommend(0.1), problems_by_budget(stopped)
    assert (advice.certified, advice.thinking_budget, stopped.until, stopped.complete) == (True, 8, 0.1, True)
    assert ruled_out < taken == len(stopped.problems)
    assert stopped.cost.generated_tokens < whole.cost.generated_tokens / 3
    assert f"after {taken} of 600 problems" in advice.caveats[0]
    assert set(stopped.problems) == set(whole.orders[0].submission[:taken])
    assert len(stopped.samples.drop(columns="look_alpha").merge(whole.samples)) == len(stopped.samples)


def test_every_reader_of_the_run_allows_for_the_looks(stopped, tmp_path):
    least = stopped.recommend(0.1).certifiable_tolerance
    stopped.samples.to_csv(tmp_path / "rows.csv")
    regraded = stopped.regrade(lambda reply, answer: reply.endswith(answer), out=tmp_path / "regraded")
    for same in (tl.load_run(stopped.path), regraded, pd.read_csv(tmp_path / "rows.csv")):
        assert recommend(same, 0.1).certifiable_tolerance == least
    naive = stopped.samples.drop(columns="look_alpha")
    assert recommend(naive, 0.1).certifiable_tolerance < least
    assert (tl.check(naive, naive).table["at_most"] < tl.check(stopped, stopped).table["at_most"]).all()


def test_interrupts_and_repeats_change_nothing(stopped, tmp_path):
    again = model()
    for _ in range(2):
        again.fails_at = again.steps + 5
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path, again)
        assert not tl.load_run(tmp_path).recommend(0.5).certified
    for _ in range(2):
        run = sweep(tmp_path, again)
        pd.testing.assert_frame_equal(run.samples, stopped.samples)
        assert (run.orders, again.generated) == (stopped.orders, stopped.cost.generated_tokens)
    assert sweep(tmp_path, again, dry_run=True).expected_tokens == 0


def test_a_pilot_is_reused_and_stays_out_of_the_figures(stopped, tmp_path):
    used = model()
    pilot = sweep(tmp_path, used, DATA[:40], until=None)
    run, opened = sweep(tmp_path, used), tl.load_run(tmp_path)
    assert used.generated < pilot.cost.generated_tokens + stopped.cost.generated_tokens
    assert opened.complete
    assert set(pilot.problems) < set(opened.problems)
    for each in (run, opened):
        pd.testing.assert_frame_equal(*(run.summary().drop(columns="waiting") for run in (each, stopped)))


def test_it_takes_over_from_an_interrupted_sweep_and_gives_way_to_a_whole_one(tmp_path):
    used, data = model(), DATA[:100]
    used.fails_at = 3
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, used, data, until=None)
    sweep(tmp_path, used, data)
    assert tl.load_run(tmp_path).recommend(0.1).certified
    sweep(tmp_path, used, data, until=None)
    sweep(tmp_path, used, data)
    assert problems_by_budget(opened := tl.load_run(tmp_path)) == [100] * 4
    assert opened.until is None
    assert used.generated == opened.cost.generated_tokens


def test_all_calls_on_a_folder_share_one_error_rate(tmp_path):
    for count in (40, 60, 70, 80):
        sweep(tmp_path, model(), DATA[:count], thinking=[8, None])
    rounds = [order["rounds"] for order in json.loads((tmp_path / "run.json").read_text())["orders"]]
    assert len(rounds) == 4
    assert 0.04 < sum(each["spent"] for each in rounds) < 0.05


def test_it_stops_at_once_where_every_cut_loses(tmp_path):
    run = sweep(tmp_path, model(lambda problem, thought, seed: thought == 20))
    assert (len(run.problems), run.recommend(0.1).thinking_budget) == (30, None)


@pytest.mark.parametrize("noise", ["between samples", "between problems"])
def test_samples_are_added_while_noise_between_them_is_what_is_left(noise, tmp_path):
    def is_right(problem, thought, seed):
        return random.Random(f"{seed if noise == 'between samples' else problem} {thought}").random() < 0.7

    run = sweep(tmp_path, model(is_right), DATA[:80], thinking=[8, None], samples=32)
    if noise == "between samples":
        assert run.recommend(0.1).certified
        assert 2 < run.settings["samples"] < 32
        assert f"It drew {run.settings['samples']} samples of each." in str(run.recommend(0.1))
    else:
        assert not run.recommend(0.1).certified
        assert run.settings["samples"] == 2  # the second shows that more would not help


def test_new_verdicts_take_up_a_cell_that_was_ruled_out(tmp_path):
    sweep(tmp_path, model(), DATA[:100])
    advice = sweep(tmp_path, model(), DATA[:100], grader=lambda reply, answer: True).recommend(0.1)
    assert (advice.certified, advice.thinking_budget) == (True, 0)


def test_agreement_gets_the_references_of_its_rounds_alone(tmp_path):
    used = model()
    run = sweep(tmp_path, used, DATA[:200], grader="agreement", temperature=1)
    assert run.complete
    assert run.recommend(0.1).thinking_budget == 8
    assert used.generated == run.cost.generated_tokens + 24 * len(run.problems)


@pytest.mark.parametrize("options", [{"until": each} for each in (0, 2, -0.1, True, "2%")] + [{"thinking": [None]}])
def test_what_cannot_be_answered_is_refused(options, tmp_path):
    with pytest.raises(InputError, match="until"):
        sweep(tmp_path, model(), **options)
    assert not any(tmp_path.iterdir())


def test_the_smallest_tolerance_takes_one_round(tmp_path):
    assert len(sweep(tmp_path, model(), DATA[:3], until=5e-324).problems) == 3


def test_the_command_line_tells_its_rounds_and_its_stop(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tl, "load_model", lambda **_: model())
    monkeypatch.setattr(tl, "load_dataset", lambda *_: DATA[:200])
    monkeypatch.setattr("thinklab.views.charts.save_chart", lambda *_, **__: None)
    assert main(f"sweep --model m --data d --thinking 0,8,none --until 0.1 --out {tmp_path}".split()) == 0
    out, err = capsys.readouterr()
    assert "round 2 of at most 6, 2 of 3 cells" in err
    assert "The sweep stopped after" in out
    assert "tolerance of 10 points" in " ".join(out.split())
