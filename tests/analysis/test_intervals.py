import itertools

import numpy as np
import pytest
from scipy import stats

from tests.analysis.simulation import baseline_rows, chances, changed
from thinklab.analysis.intervals import Moments


def moments(scores):
    """Of scores shaped [group, problem]."""
    scores = np.atleast_2d(np.asarray(scores, float))
    return Moments.of(scores.ravel(), np.indices(scores.shape)[0].ravel(), len(scores))


@pytest.mark.parametrize(("right", "problems"), [(0, 1), (1, 1), (0, 30), (1, 30), (17, 30), (30, 30), (499, 500)])
def test_one_sample_per_problem_gives_clopper_pearson(right, problems):
    expected = stats.binomtest(right, problems).proportion_ci(method="exact")
    assert np.ravel(moments(np.arange(problems) < right).interval()) == pytest.approx(list(expected), abs=1e-8)


def test_no_discordant_pair_still_leaves_the_binomial_doubt():
    assert moments(np.zeros(30)).lower(-1, 0.05) == pytest.approx(0.05 ** (1 / 30) - 1)


@pytest.mark.parametrize(
    ("scores", "worst"),
    [
        ([0, 0.25, 0.5, 1, 1, 1] * 5, 0),
        ([0.75] + [1] * 29, 0),
        ([0] * 29 + [0.25], -1),
        ([0] * 480 + [-0.25] * 9 + [0.25] * 9 + [-1, 0.5], -1),
    ],
)
def test_the_closed_form_agrees_with_the_bootstrap_that_it_stands_for(scores, worst):
    weights = np.random.default_rng(0).dirichlet(np.ones(len(scores) + 1), 20_000)
    found = moments(scores).lower(worst, 0.025).item()
    assert np.mean(weights @ [*scores, worst] < found) == pytest.approx(0.025, abs=0.006)


@pytest.mark.parametrize("problems", [30, 150])
@pytest.mark.parametrize("alpha", [0.05, 0.025])
def test_a_bound_on_paired_differences_errs_no_more_than_it_claims(problems, alpha):
    """Summed over every possible outcome. Rare losses and gains are where three moments fit the bootstrap worst."""
    lost, gained = np.array([(x, y) for x in range(problems + 1) for y in range(problems - x + 1)]).T
    place = np.arange(problems)
    lower = moments((place >= problems - gained[:, None]) * 1.0 - (place < lost[:, None])).lower(-1, alpha)
    for loss, gain in itertools.product(np.geomspace(0.005, 0.4, 12), [0, 0.003, 0.01, 0.03, 0.1, 0.4]):
        chance = stats.binom.pmf(lost, problems, loss) * stats.binom.pmf(gained, problems - lost, gain / (1 - loss))
        assert chance[lower > gain - loss].sum() <= alpha


@pytest.mark.parametrize("problems", [30, 500])
@pytest.mark.parametrize(("mean", "correlation", "samples"), [(0.5, 0.5, 4), (0.97, 0.9, 16), (0.1, 1, 1), (0.6, 0, 8)])
def test_accuracy_intervals_cover(problems, mean, correlation, samples):
    rng = np.random.default_rng(1)
    low, high = moments(rng.binomial(samples, chances(rng, (1500, problems), mean, correlation)) / samples).interval()
    assert np.mean((low <= mean) & (mean <= high)) >= 0.93


@pytest.mark.parametrize("problems", [30, 500])
@pytest.mark.parametrize(("loss", "churn", "clustered"), [(0.02, 0, True), (0, 0.04, False), (0.3, 0.2, True)])
def test_difference_intervals_cover(problems, loss, churn, clustered):
    rng = np.random.default_rng(2)
    baseline = baseline_rows(rng, (1500, problems, 4))
    scores = changed(rng, baseline, loss, churn, clustered).mean(axis=2) - baseline.mean(axis=2)
    low, high = moments(scores).interval(-1, 1)
    assert np.mean((low <= -loss) & (-loss <= high)) >= 0.93


def test_on_many_problems_the_interval_is_hardly_wider_than_a_t_interval():
    scores = np.random.default_rng(3).binomial(4, 0.6, 2000) / 4
    low, high = moments(scores).interval()
    assert 1 < (high - low).item() / np.ptp(stats.ttest_1samp(scores, 0).confidence_interval()) < 1.05


def test_a_group_without_scores_has_no_interval():
    assert np.isnan(moments([np.nan, np.nan]).interval()).all()


@pytest.mark.parametrize("alpha", [5e-4, 5e-5])
def test_a_test_keeps_the_tiny_error_rate_that_many_cells_and_looks_leave_it(alpha):
    """By the sum over all outcomes, where a rare loss hides among rare gains and is 2 points more common."""
    problems, (gains, losses) = 588, np.indices((40, 40)).reshape(2, -1)
    rank = np.arange(problems)
    differences = 1.0 * (rank < gains[:, None]) - (rank[::-1] < losses[:, None])
    passes = moments(differences).lower(-1, alpha) >= -0.02
    outcomes = np.column_stack([gains, losses, problems - gains - losses])[passes]
    for gain in (0.002, 0.005, 0.01):
        assert 0 < stats.multinomial.pmf(outcomes, problems, [gain, gain + 0.02, 0.98 - 2 * gain]).sum() <= alpha
