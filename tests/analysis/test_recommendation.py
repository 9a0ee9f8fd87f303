import json
import math

import numpy as np
import pytest

from tests.analysis.simulation import Scenario, chain
from tests.analysis.synthetic import as_run, cell_rows, codes, table
from thinklab.analysis import recommend
from thinklab.analysis.summary import summarize
from thinklab.errors import InputError
from thinklab.rules.base import Rule

pytestmark = pytest.mark.filterwarnings("error")


def run_of(lost, problems=500, rules=(), **settings):
    """A run in which each (thinking, response, rule) cell gets this many of the problems wrong."""
    cells = [cell_rows(np.arange(problems) >= count, *cell) for cell, count in lost.items()]
    samples = table(*cells)
    given = {rule.label: rule for rule in rules}
    return as_run(samples, rules={label: given.get(label) or Rule(label) for label in set(samples["rule"])}, **settings)


PLATEAU = {(None,): 0, (800,): 0, (400,): 1, (200,): 100}


def test_the_end_of_a_plateau_with_its_saving_cost_and_request():
    best = recommend(run_of(PLATEAU), price=2.0)
    assert (best.cell, best.certified, best.problems_needed) == (("operator", 400, None, None), True, None)
    assert (best.tokens, best.tokens_saved, best.loss, best.accuracy) == pytest.approx((500, 600, 0.002, 0.998))
    assert (best.cost, best.baseline_cost) == pytest.approx((0.001, 0.0022))
    request = {"max_tokens": 32768, "reasoning_max_tokens": 400, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert best.request == request == json.loads(str(best).split("Request for FastDeploy: ")[1].splitlines()[0])
    assert "cost 1.00 USD instead of 2.20 USD" in " ".join(str(best).split())


def test_thirty_problems_cannot_certify_even_without_a_discordant_pair():
    run = run_of({(None,): 0, (400,): 0, (200,): 9}, problems=30)
    best = recommend(run)
    assert (best.thinking_budget, best.certified) == (400, False)
    # The first of two cells in a chain has three quarters of the 5%, and a cell alone has it all.
    assert best.certifiable_tolerance == math.ceil(1000 * (1 - 0.0375 ** (1 / 30))) / 1000
    assert best.problems_needed == 170  # The first round number after log(0.0375) / log(0.98).
    alone = recommend(run_of({(None,): 0, (400,): 0}, problems=30))
    assert (alone.certifiable_tolerance, alone.problems_needed) == (
        math.ceil(1000 * (1 - 0.05 ** (1 / 30))) / 1000,
        150,
    )
    assert "not certified" in str(best)
    assert recommend(run, best.certifiable_tolerance).certified
    assert not recommend(run, best.certifiable_tolerance - 0.001).certified
    assert recommend(run_of({(None,): 0, (400,): 0}, problems=150)).certified


def test_one_unlucky_problem_hides_neither_the_estimate_nor_the_advice():
    best = recommend(run_of({(None,): 0, (800,): 1, (400,): 0, (200,): 0, (100,): 9}, problems=30))
    assert (best.thinking_budget, best.certified) == (200, False)
    assert best.problems_needed > 150
    kept = recommend(run_of({(None,): 0, (800,): 1}, problems=30))
    assert kept.cell == kept.baseline
    assert f"about {kept.problems_needed:,} problems" in " ".join(str(kept).split())


def test_a_cell_beyond_a_dip_is_reached_but_needs_more_evidence():
    assert recommend(run_of({(None,): 0, (800,): 0, (400,): 60, (200,): 0})).thinking_budget == 200
    assert recommend(run_of({(None,): 0, (800,): 4, (400,): 60, (200,): 60})).certified
    beyond = recommend(run_of({(None,): 0, (800,): 60, (400,): 60, (200,): 4}))
    assert (beyond.thinking_budget, beyond.certified) == (200, False)


def test_a_better_cell_beyond_a_dip_is_found_and_a_bad_one_rarely():
    assert Scenario(chain([0.15, 0.3, -0.1, 0.3, 0.3]), problems=300, samples=1).outcomes(50, seed=0)["saving"] >= 0.8
    assert Scenario(chain([0.3, *[0.0201] * 8]), problems=300, samples=2).outcomes(100, seed=0)["wrong"] <= 0.05


@pytest.mark.parametrize("right", [0, 3])
def test_no_cut_is_advised_where_next_to_nothing_is_right(right):
    best = recommend(run_of({(None,): 500 - right, (400,): 500 - right, (0,): 500}))
    assert (best.cell, best.certified, best.problems_needed) == (best.baseline, False, None)
    assert "nothing_to_lose" in codes(best.findings)
    assert recommend(run_of({(None,): 500 - right, (400,): 200, (0,): 500})).thinking_budget == 400


def test_a_saving_of_next_to_nothing_is_no_saving():
    best = recommend(run_of({(None,): 0, (999,): 0, (400,): 100}))
    assert (best.cell, best.certified) == (best.baseline, False)
    assert "no_saving" in codes(recommend(run_of({(None,): 0, (999,): 0})).findings)
    assert recommend(run_of({(None,): 0, (985,): 0})).certified


@pytest.mark.parametrize("lost", range(11, 30, 3))
def test_a_loss_is_called_chance_only_if_its_interval_holds_zero(lost):
    right, gained = np.arange(500) >= 6, np.arange(500) < 6
    samples = table(cell_rows(right), cell_rows(gained | (np.arange(500) >= 12 + lost), 400))
    may_be_chance = summarize(samples)["difference_high"][0] >= 0
    assert (recommend(samples).problems_needed is not None) == may_be_chance


def test_a_deeper_cut_that_is_only_likely_is_mentioned_but_not_chosen():
    best = recommend(run_of({(None,): 0, (800,): 0, (400,): 7}))
    assert (best.thinking_budget, best.certified) == (800, True)
    assert "deeper_cut" in codes(best.evidence)


def test_where_every_cut_loses_the_baseline_stays():
    run = run_of({(None,): 0, (400,): 50})
    best = recommend(run)
    assert (best.cell, best.certified, best.tokens_saved) == (("operator", None, None, None), False, 0)
    assert best.problems_needed is None
    assert "reasoning_max_tokens" not in best.request
    assert recommend(run, best.certifiable_tolerance).thinking_budget == 400


def test_without_a_cut_the_answer_says_what_the_safest_would_save_and_lose():
    run = run_of({(None,): 0, (800,): 50, (400,): 90})
    [row] = summarize(run).query("thinking_budget == 800").itertuples()
    saving = 1 - row.total_tokens / run.samples.query("thinking_budget.isna()")["total_tokens"].mean()
    loss = f"{-100 * row.difference:.1f} points (95% interval {-100 * row.difference_high:.1f} to "
    assert recommend(run).evidence[1] == (
        f"The safest is thinking limited to 800 tokens. It saves {saving:.0%} of the tokens, and loses {loss}"
        f"{-100 * row.difference_low:.1f})."
    )


def test_a_budget_that_cuts_nothing_is_no_saving():
    best = recommend(run_of({(None,): 0, (1000,): 0}))
    assert (best.thinking_budget, best.certified, best.certifiable_tolerance) == (None, False, None)


def test_a_costly_bad_response_budget_does_not_block_the_others():
    lost = {(t, r): 200 * (r == 8 or t == 100) for t in (None, 400, 100) for r in (None, 50, 8)}
    best = recommend(run_of(lost))
    assert (best.cell, best.request["response_max_tokens"]) == (("operator", 400, 50, None), 50)


def test_chains_share_the_error_rate_and_hand_it_on():
    # Four losses in 500 are certified at 5% (a bound of 0.0182) and not at 2.5% (0.0204).
    cells = {(None,): 0, (400,): 4}
    assert recommend(run_of(cells)).certified
    assert not recommend(run_of(cells | {(400, None, "vllm"): 99})).certified
    assert recommend(run_of(cells | {(400, None, "vllm"): 99}), rule="operator").certified
    assert recommend(run_of(cells | {(800, None, "vllm"): 0})).cell == ("operator", 400, None, None)


def test_only_cells_that_an_engine_can_express_are_chosen():
    lost = {(t, r, rule): 0 for rule in ("wait", "vllm") for t in (None, 400) for r in (None, 50)}
    best = recommend(run_of(lost | {(8, None, "wait"): 0}))
    assert (best.cell, best.request["thinking_token_budget"]) == (("vllm", 400, None, None), 400)
    assert "cells_left_out" in codes(best.findings)
    only_wait = recommend(run_of({(None, None, "wait"): 0, (8, None, "wait"): 0}))
    assert (only_wait.request, only_wait.certified) == (None, False)


def test_no_thinking_may_win_though_a_budget_of_zero_fails():
    best = recommend(run_of({(None,): 0, (0,): 100, (None, None, "off"): 0}, chat_template_kwargs={"x": 1}))
    assert best.request["chat_template_kwargs"] == {"x": 1, "enable_thinking": False}
    assert best.headline == "Recommended: thinking turned off"


def test_without_an_unlimited_cell_the_largest_is_the_baseline():
    best = recommend(run_of({(800,): 0, (400,): 0, (None, None, "off"): 300}))
    assert (best.baseline, best.thinking_budget, best.tokens_saved) == (("operator", 800, None, None), 400, 400)
    assert "limited_baseline" in codes(best.findings)


@pytest.mark.parametrize("cell", [(None,), (8, 4), (None, None, "off")])
def test_a_single_cell_of_a_single_row(cell):
    best = recommend(run_of({cell: 1}, problems=1))
    assert (best.cell, best.certified, best.accuracy) == (best.baseline, False, 0)
    assert "No cut to recommend" in str(best)


def test_a_partial_cell_is_judged_on_the_problems_that_it_has():
    lengths = np.where(np.arange(500) < 200, 100, 5000)
    samples = table(cell_rows(np.ones(500), total_tokens=lengths), cell_rows(np.ones(200), 800, total_tokens=100))
    assert recommend(samples).tokens_saved == 0
    samples.loc[500:, "total_tokens"] = 90
    best = recommend(as_run(samples, complete=False))
    assert (best.problems, best.tokens_saved) == (200, 10)
    assert "Partial run" in str(best)


def test_caveats_and_labels_are_text_in_both_displays():
    label = "<img src=x onerror=alert(1)>"
    lost = {(None, None, "vllm"): 0, (8, None, label): 0}
    run = run_of(lost, rules=[Rule("vllm", "Stop.", label=label)], note="<b>Demo</b>")
    run.samples.loc[:20, "finish_reason"] = "length"
    best = recommend(run)
    page = best._repr_html_()
    assert "<img" not in page
    assert "&lt;b&gt;Demo" in page
    for text in (page, str(best)):
        assert "ran into max_tokens" in text
        assert "must be set to inject" in " ".join(text.split())


@pytest.mark.parametrize(
    "options", [{"tolerance": 2}, {"tolerance": -0.1}, {"tolerance": math.nan}, {"price": "1"}, {"rule": "vllm"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError) as caught:
        recommend(run_of(PLATEAU, problems=2), **options)
    assert [caught.value.field] == list(options)


def test_an_empty_run_says_how_to_go_on():
    with pytest.raises(InputError, match="no finished samples"):
        recommend(cell_rows([1])[:0])


def test_looking_at_many_bad_cells_rarely_certifies_one():
    # Testing each of these at 5% would certify one in about half of the runs.
    assert Scenario(chain([0.0201] * 20), problems=300, samples=2).outcomes(100, seed=0)["wrong"] <= 0.05


def test_a_real_plateau_is_found():
    assert Scenario(chain([0, 0, 0.1])).outcomes(60, seed=0)["saving"] >= 0.8
