import numpy as np
import pytest

from tests.analysis import truths
from tests.analysis.synthetic import as_run, cell_rows, codes, table
from thinklab.analysis import recommend
from thinklab.errors import InputError
from thinklab.rules.base import Rule

pytestmark = pytest.mark.filterwarnings("error")
KIND = np.array(["easy", "easy", "hard"] * 300)
EASY, ALL = KIND == "easy", np.ones(900)


def rows(right, *cell, **columns):
    return cell_rows(right, *cell, **{"kind": KIND, "prompt_tokens": 50} | columns)


def run_of(*cells, rules=()):
    samples, given = table(rows(ALL), *cells), {rule.label: rule for rule in rules}
    return as_run(samples, rules={label: given.get(label) or Rule(label) for label in samples["rule"].unique()})


def test_each_category_gets_its_request_and_the_costs_are_blended():
    mix = recommend(run_of(rows(ALL, 600), rows(EASY, 100)), by="kind", price={"input": 1, "output": 4})
    assert mix.certified
    assert {kind: request["reasoning_max_tokens"] for kind, request in mix.requests.items()} == {
        "easy": 100,
        "hard": 600,
    }
    tokens = 200 * 2 / 3 + 700 / 3
    assert (mix.tokens, mix.baseline_tokens, mix.loss) == pytest.approx((tokens, 1100, 0))
    assert (mix.cost, mix.baseline_cost) == pytest.approx(((4 * tokens + 50) / 1e6, 4450 / 1e6))
    assert mix.single.thinking_budget == 600
    assert (mix.tokens_saved_over_single, mix.cost_saved_over_single) == pytest.approx((1000 / 3, 4000 / 3e6))
    assert mix.table[["kind", "problems", "tokens"]].to_numpy().tolist() == [["easy", 600, 200], ["hard", 300, 700]]
    text = " ".join(str(mix).split())
    assert "over all problems together is within a tolerance of 2 points" in text
    assert "takes 333 tokens a request more" in text


def test_categories_that_are_alike_get_one_budget():
    mix = recommend(run_of(rows(ALL, 600), rows(0 * ALL, 100)), by="kind")
    assert (set(mix.cells.values()), mix.certified, mix.tokens_saved_over_single) == ({mix.single.cell}, True, 0)


def test_a_blend_is_rounded_as_the_summary_is():
    for wrong in range(1, 16, 2):  # each accuracy lies halfway between two of one decimal
        samples = cell_rows(np.arange(48) >= 3 * wrong, kind=np.arange(48) % 7)
        assert f"{1 - wrong / 16:.1%} of its answers" in recommend(samples, by="kind").finding


def test_few_problems_and_unfinished_runs_are_never_certified():
    run = run_of(rows(ALL, 600), rows(EASY, 100))
    few = recommend(run.samples[run.samples["problem_id"].str.len() < 4], by="kind")
    assert (few.certified, few.cells["easy"].thinking_budget) == (False, 100)
    assert "not_certified" in codes(few.findings)
    assert not recommend(run.samples.assign(partial_run="counted"), by="kind").certified
    assert not recommend(run.samples.assign(graded=run.samples.index > 0), by="kind").certified
    waiting = recommend(run.samples.assign(partial_run="waiting"), by="kind", price=1)
    assert str(waiting).startswith("No recommendation yet")


def test_one_server_gives_all_the_requests():
    other = Rule("operator", inject="\n</think>\n", label="other")
    run = run_of(rows(EASY, 100), rows(~EASY, 200, None, "other"), rows(~EASY, 300, None, "sglang"), rules=[other])
    mix = recommend(run, by="kind")
    # 200 would need a server that was started with another sequence. SGLang's 300 can be put in FastDeploy's terms.
    assert [mix.cells[kind].thinking_budget for kind in ("easy", "hard")] == [100, 300]
    assert (mix.server, mix.requests["easy"].keys()) == ("fastdeploy", mix.requests["hard"].keys())


def test_several_columns_missing_values_and_markup_in_them():
    run = run_of(rows(EASY, 100))
    run.samples["tag"] = np.where(run.samples["kind"] == "easy", "<img src=x>", None)
    mix = recommend(run, by=["kind", "tag"])
    assert list(mix.requests) == [("easy", "<img src=x>"), ("hard", None)]
    assert "<img" not in mix._repr_html_()


def test_the_order_of_the_rows_does_not_matter():
    samples = truths.categorised(np.random.default_rng(0), [[0, 0.01, 0.03], [0.01, 0.05, 0.1]], 600)
    shuffled = samples.sample(frac=1, random_state=0)
    assert recommend(shuffled, 0.05, by="category").cells == recommend(samples, 0.05, by="category").cells


@pytest.mark.parametrize("by", ["correct", "thinking_end", "rule", ["kind", "rule"], "sample", "nowhere", []])
def test_a_category_must_be_known_before_the_request(by):
    with pytest.raises(InputError) as caught:
        recommend(run_of(rows(EASY, 100)), by=by)
    assert caught.value.field == "by"


def test_many_categories_give_no_more_wrong_guarantees():
    # Each category's luckiest cell, tested on the same problems, would be certified in nearly every run.
    assert truths.mixes(20, 0, [[0.0801] * 4] * 20, 400, 0.04, samples=1)["wrong"] <= 0.05


def test_an_input_price_counts_each_cells_own_prompt():
    run = run_of(rows(ALL, 400), rows(ALL, 300, None, "vllm", prompt_tokens=1000))
    assert recommend(run, price=2).thinking_budget == 300
    best = recommend(run, price={"input": 0.5, "output": 2})
    assert (best.thinking_budget, best.cost) == (400, pytest.approx((25 + 1000) / 1e6))
    assert "at 0.5 USD per million input tokens and 2 USD per million output tokens" in " ".join(best.findings)


@pytest.mark.parametrize("price", [{"input": 1}, {"output": 1, "cached": 1}, {"input": -1, "output": 1}, (1, 2), True])
def test_a_bad_price_is_refused(price):
    with pytest.raises(InputError) as caught:
        recommend(run_of(), price=price)
    assert caught.value.field == "price"


def test_the_finding_has_units():
    best = recommend(run_of(rows(np.arange(900) >= 9, 400, 50)))
    assert best.finding == (
        "With thinking limited to 400 tokens and the response limited to 50 tokens, the model generates 450 tokens a "
        "request on average instead of 1,100 (a saving of 59%), and 99.0% of its answers are right, against 100.0% "
        "with unlimited thinking (the baseline)."
    )
    assert best.lead == (
        "It saves 59% of the tokens (450 a request instead of 1,100), and loses 1.0 points of accuracy (99.0% against "
        "100.0% with unlimited thinking)."
    )
    assert "(a saving of 1.8%)" in recommend(run_of(rows(ALL, 980))).finding  # as on a report's tile
