"""Which run or rule is better. The tables have a known truth."""

import numpy as np
import pytest

import thinklab as tl
from tests.analysis.synthetic import as_run, cell_rows, reasoner, table
from thinklab.analysis import comparison
from thinklab.analysis.paired import MacroAverage, pair_rules, pair_runs
from thinklab.analysis.scores import Scores
from thinklab.analysis.verdicts import between_rules, between_runs

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
RIGHT = np.arange(200) < 120


def of_runs(**tables):
    return between_runs({name: {"": Scores.of(as_run(samples))} for name, samples in tables.items()})


def of_rules(samples):
    return between_rules({"": Scores.of(as_run(samples))})


def test_the_better_run_is_named_with_the_interval_of_compare_in_either_order(monkeypatch):
    old, new = cell_rows(RIGHT), cell_rows(np.arange(200) < 150, total_tokens=np.arange(200) + 450)
    monkeypatch.setattr(comparison, "ALPHA", 0.05 * 2 / 3)
    row = tl.compare(as_run(old), as_run(new)).iloc[0]
    for verdict in (of_runs(old=old, new=new), of_runs(new=new, old=old)):
        assert verdict.decided
        assert verdict.headline == (
            "new is more accurate than old by 15.0 percentage points with unlimited thinking, and new uses 50% fewer "
            "tokens"
        )
        said = " ".join(verdict.lines)
        assert f"between {100 * row.difference_low:.1f} and {100 * row.difference_high:.1f} percentage points" in said


@pytest.mark.parametrize(("runs", "budgets"), [(2, [None]), (2, [8, 16, None]), (3, [8, None])])
def test_all_of_a_verdicts_comparisons_share_one_error_rate(monkeypatch, runs, budgets):
    spent = {}

    def noting(method):
        def noted(average, alpha):
            spent[method, *sorted(average.accuracies)] = alpha
            return method(average, alpha)

        return noted

    for method in (MacroAverage.interval, MacroAverage.token_interval):
        monkeypatch.setattr(MacroAverage, method.__name__, noting(method))
    rights = iter(range(50, 200, 15))
    of_runs(**{f"r{n}": table(*(cell_rows(np.arange(200) < next(rights), b) for b in budgets)) for n in range(runs)})
    assert sum(spent.values()) == pytest.approx(0.05)


def test_a_small_gap_is_not_called_and_a_dearer_winner_is_a_trade():
    verdict = of_runs(a=cell_rows(RIGHT), b=cell_rows(np.arange(200) < 122))
    assert (verdict.headline, verdict.decided) == ("These problems cannot tell whether b or a is better", False)
    assert "may be chance" in verdict.lines[0]
    dear = cell_rows(np.arange(200) < 160, total_tokens=4400)
    assert of_runs(a=cell_rows(RIGHT), b=dear).headline.endswith("and a uses 75% fewer tokens")


def test_a_difference_under_a_budget_is_found_where_the_baselines_are_the_same():
    a, b = (table(cell_rows(np.arange(200) < right, 64), cell_rows(RIGHT)) for right in (40, 100))
    assert of_runs(a=a, b=b).headline == (
        "b is more accurate than a by 30.0 percentage points with thinking limited to 64 tokens; with unlimited "
        "thinking there is no clear difference"
    )
    short = table(cell_rows(np.arange(200) < 100, 64), cell_rows(RIGHT, total_tokens=550))
    assert of_runs(a=a, b=short).headline.endswith("no clear difference, and b uses 50% fewer tokens")


def test_the_luckiest_of_many_cells_wins_nothing():
    def noise(seed):
        random = np.random.default_rng(seed)
        return table(*(cell_rows(random.random(300) < 0.5, budget) for budget in [*range(10, 400, 10), None]))

    pairs = [(noise(seed), noise(100 + seed)) for seed in range(6)]
    assert sum((tl.compare(a, b).eval("difference_low * difference_high") > 0).any() for a, b in pairs) >= 3
    assert sum(of_runs(a=a, b=b).decided for a, b in pairs) <= 1


def test_of_three_runs_a_winner_must_beat_both():
    low, high, top = (cell_rows(np.arange(200) < right) for right in (80, 150, 152))
    assert of_runs(a=low, b=high, c=top).headline.startswith(
        "No clear winner among the 3 runs, but c is more accurate than"
    )
    verdict = of_runs(a=low, b=top, c=cell_rows(RIGHT))
    assert verdict.headline.startswith(
        "b is more accurate than each of the other 2 runs with unlimited thinking, and leads the next by 16.0"
    )


def test_runs_with_no_common_problem_or_cell():
    other = as_run(cell_rows(RIGHT), questions={f"p{index}": f"other {index}" for index in range(200)})
    contestants = {"a": {"": Scores.of(as_run(cell_rows(RIGHT)))}, "b": {"": Scores.of(other)}}
    assert between_runs(contestants).headline == "These runs cannot be ranked"
    levels = table(*(cell_rows(np.arange(200) < n, rule="effort", setting=s) for s, n in (("low", 20), ("high", 170))))
    said = of_runs(a=cell_rows(RIGHT), b=levels).headline
    assert "by 25.0 percentage points with unlimited thinking for a and effort set to high for b" in said


def test_ungraded_rows_and_unshuffled_problems_decide_nothing():
    better = cell_rows(np.arange(200) < 150)
    ungraded = better.assign(graded=np.arange(200) < 150)
    ungraded.loc[:29, "graded"] = False
    verdict = of_runs(a=cell_rows(RIGHT), b=ungraded)
    assert verdict.headline.startswith("Unfinished, so provisional: These problems cannot tell")
    stopped = {"a": {"": Scores.of(as_run(cell_rows(RIGHT)))}, "b": {"": Scores.of(as_run(better, complete=False))}}
    assert "no random sample" in between_runs(stopped).lines[0]


def test_datasets_count_equally_and_problems_meet_only_within_one():
    def runs(small, large):
        sizes = {"small": (small, 100), "large": (large, 1000)}
        return {name: Scores.of(as_run(cell_rows(np.arange(n) < right))) for name, (right, n) in sizes.items()}

    verdict = between_runs({"a": runs(40, 500), "b": runs(80, 500)})
    assert verdict.headline.startswith("b is more accurate than a by 20.0 percentage points")
    assert any("ahead of a on small (by 40.0" in line and "on large" not in line for line in verdict.lines)


def test_one_rule_and_off_have_no_verdict():
    assert of_rules(reasoner(rules=("operator", "off"), problems=20)) is None


def test_the_rule_that_finds_answers_sooner_wins():
    verdict = of_rules(reasoner(rules=("operator", "vllm"), thinking=(128, 256, 512, None), problems=300))
    assert verdict.headline.startswith("Hard cut is more accurate than vLLM's cut by")
    assert verdict.headline.endswith("at equal tokens")


def test_a_rule_gains_nothing_by_spending_more_or_by_having_more_cells():
    """Both rules lie on one curve, on which each doubling of the tokens is worth 10 points."""

    def curve(rule, tokens):
        shares = 0.2 + 0.1 * np.log2(np.array(tokens) / 100)
        rows = (np.arange(4000) < 4000 * share for share in shares)
        return [
            cell_rows(right, n, rule=rule, total_tokens=t)
            for n, (right, t) in enumerate(zip(rows, tokens, strict=True))
        ]

    samples = table(*curve("operator", [100, 200, 400, 800, 1600, 3200]), *curve("vllm", [300, 1200, 6400]))
    paired, overlap = pair_rules(Scores.of(samples), "operator", "vllm")
    assert MacroAverage((paired,)).difference == pytest.approx(0, abs=0.001)
    assert overlap
    assert not of_rules(samples).decided


def test_probes_are_charged_to_an_early_exit():
    fixed = [cell_rows(np.arange(400) < right, budget) for budget, right in ((100, 100), (400, 200), (900, 300))]
    exit_ = {"rule": "exit", "setting": "2", "total_tokens": 200}
    for probes, winner in ((1, "Exit"), (800, "Hard cut")):
        exits = cell_rows(np.arange(400) < 200, probe_tokens=probes, **exit_)
        assert of_rules(table(*fixed, exits).fillna({"probe_tokens": 0})).headline.startswith(
            f"{winner} is more accurate"
        )


def test_a_run_against_itself_differs_nowhere():
    scores = Scores.of(as_run(reasoner(problems=20)))
    pairs = pair_runs(scores, scores)
    assert next(iter(pairs)) == (scores.baseline,) * 2
    assert [MacroAverage((paired,)).difference for paired in pairs.values()] == [0] * 7


@pytest.mark.parametrize(
    ("rivals", "scope"), [(["b"], "(compared on easy only)"), (["b", "c"], "(a compared on easy only)")]
)
def test_the_headline_names_the_datasets_unless_it_rests_on_all(rivals, scope):
    good, poor = (Scores.of(as_run(cell_rows(np.arange(200) < count))) for count in (190, 100))
    others = {name: {"easy": poor, "hard": poor} for name in rivals}
    headline = between_runs({"a": {"easy": good}} | others).headline
    assert headline.startswith("a is more accurate")
    assert headline.endswith(scope)
    assert "only" not in between_runs({"a": {"easy": good, "hard": good}} | others).headline
