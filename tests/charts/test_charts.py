import io
import subprocess
import sys

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.analysis.synthetic import as_run, cell_rows, reasoner, table
from tests.charts.helpers import KINDS, assert_apart_and_on_the_page, drawn, labelled, legend_of, ticks_of, words
from thinklab.analysis import recommend
from thinklab.analysis.scores import Scores
from thinklab.analysis.summary import summarize
from thinklab.analysis.votes import sample_more
from thinklab.errors import InputError
from thinklab.views.charts import plot, save_chart
from thinklab.views.charts.kinds import CHART_KINDS
from thinklab.views.charts.text import cjk_family

pytestmark = pytest.mark.filterwarnings("error")
AWKWARD = r"_$\frac{$ 100%"


@pytest.fixture(scope="module")
def run():
    return as_run(reasoner(problems=300))


@pytest.fixture(scope="module")
def summary(run):
    return summarize(run.samples)


def test_the_default_is_accuracy_against_tokens_with_its_band_and_recommendation(run, summary):
    ax = drawn(run)
    assert ax.lines[0].get_xydata() == pytest.approx(summary[["total_tokens", "accuracy"]].to_numpy())
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band) == {*summary["ci_low"], *summary["ci_high"]}
    best = recommend(run)
    assert labelled(ax, "recommended").get_xydata()[0] == pytest.approx([best.tokens, best.accuracy])
    assert best.headline in words(ax)
    assert "ecommended" not in words(drawn(run, tolerance=None))


@pytest.mark.parametrize(("kind", "column"), [("budget", "accuracy"), ("difference", "difference")])
def test_zero_and_unlimited_have_places_on_the_log_axis(run, summary, kind, column):
    ax = drawn(run, kind)
    x, y = ax.lines[0].get_data()
    assert list(x[:-1]) == [0, 128, 256, 512, 1024, 2048]
    assert y == pytest.approx(summary[column].to_numpy())
    steps = np.diff(ax.transData.transform(ax.lines[0].get_xydata())[:, 0])
    assert steps[1:-1] == pytest.approx(steps[1])
    assert 0.5 < steps[0] / steps[1] == pytest.approx(steps[-1] / steps[1])
    assert [label.get_text() for label in ax.get_xticklabels()][::6] == ["0", "∞"]


def test_no_thinking_is_a_level_and_not_the_unlimited_point():
    ax = drawn(table(cell_rows([1, 1], 8), cell_rows([1, 0], rule="off")), "budget")
    assert list(labelled(ax, "no thinking").get_ydata()) == [0.5, 0.5]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["8"]


def test_runs_rules_and_metadata_are_overlaid(run):
    other = as_run(reasoner(rules=("operator", "vllm"), problems=20), complete=False)
    ax = drawn({"old": run, "new": other}, "budget")
    expected = summarize(other.samples, warn=False).query("rule == 'vllm'")["accuracy"].to_numpy()
    assert labelled(ax, "new, vLLM's cut").get_ydata() == pytest.approx(expected)
    assert len({(line.get_color(), line.is_dashed()) for line in ax.lines[:3]}) == 3
    assert "new: Partial run" in words(ax)
    assert "first (2)" in words(drawn([run, other]))
    expected = summarize(run.samples, by="level").query("level == 3")["accuracy"].to_numpy()
    assert labelled(drawn(run, by="level"), "level 3").get_ydata() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["tokens", "budget"])
def test_drawing_twice_on_the_same_axes_overlays(run, kind):
    other = as_run(reasoner(thinking=(8, 9000), problems=20), name="second", note="Demo")
    ax, together = drawn(run, kind), drawn([run, other], kind)
    mine = ax.text(0.5, 0.5, "$x^2$", transform=ax.transAxes)
    assert plot(other, kind, ax=ax) is ax
    assert [line.get_color() for line in ax.lines] == [line.get_color() for line in together.lines]
    assert (ax.get_xlim(), ax.get_ylim()) == (together.get_xlim(), together.get_ylim())
    assert [text.get_text() for text in ax.texts] == ["$x^2$", *(text.get_text() for text in together.texts)]
    assert mine.get_parse_math()
    with pytest.raises(InputError, match="new axes"):
        plot(run, "heatmap", ax=ax)
    ax.clear()
    assert plot(run, "heatmap", ax=ax).images


def test_cleared_axes_are_drawn_again_like_new_ones(run):
    ax = drawn(cell_rows([1, 0]))
    ax.clear()
    fresh = drawn(run)
    assert plot(run, ax=ax).caption == fresh.caption
    assert [line.get_xydata().tolist() for line in ax.lines] == [line.get_xydata().tolist() for line in fresh.lines]


def test_of_two_runs_the_first_has_its_points_labelled(run, summary):
    ax = drawn({"old": run, "new": run})
    assert {text.get_text(): text.xy for text in ax.texts}["0"][0] == pytest.approx(summary["total_tokens"].iloc[0])
    assert "Points of old are labelled with their thinking budget." in ax.caption


def test_points_are_labelled_with_their_budgets(run, summary):
    labels = {text.get_text(): text.xy for text in drawn(run).texts}
    for text, row in zip(["0", "128", "256", "512", "1,024", "2,048", "unlimited"], summary.itertuples(), strict=True):
        assert labels[text] == pytest.approx((row.total_tokens, row.accuracy))


def test_response_budgets_take_the_colours_or_else_the_dashes():
    samples = reasoner((0, 256, None), (64, None), ("operator", "vllm"), problems=20)
    ax = drawn(samples, rule="vllm", tolerance=None)
    assert legend_of(ax.get_legend()) == ["response unlimited", "response 64"]
    assert len({(line.get_color(), line.get_marker()) for line in ax.lines}) == 2
    assert legend_of(drawn(samples, rule="vllm", label="mine").get_legend())[0] == "mine, response unlimited"
    ax = drawn(samples, tolerance=None)
    assert legend_of(ax.get_legend()) == ["hard cut", "vLLM's cut", "response unlimited", "response 64"]
    assert [line.is_dashed() for line in ax.lines] == [True, False, True, False]
    expected = summarize(samples)["accuracy"].to_numpy().reshape(2, 3, 2).transpose(0, 2, 1).reshape(4, 3)
    assert np.array([line.get_ydata() for line in ax.lines]) == pytest.approx(expected)


def test_a_new_kind_is_a_function_and_a_line_of_the_registry(run, summary, monkeypatch):
    def costs(chart, *, rule=None):
        chart.ax.plot(chart.one_rule(rule)["total_tokens"].to_numpy())
        chart.description, chart.ylabel = "What each cell costs", "Tokens"

    monkeypatch.setitem(CHART_KINDS, "costs", costs)
    ax = plot(run, "costs", rule="operator", style="paper")
    assert ax.lines[0].get_ydata() == pytest.approx(summary["total_tokens"].to_numpy())
    assert ax.get_ylabel() == "Tokens"
    assert ax.caption == "What each cell costs, for Example-4B on examples (300 problems × 4 samples)."


def test_a_sweep_of_response_budgets_alone_runs_along_them():
    ax = drawn(table(cell_rows([0, 0], None, 8), cell_rows([1, 0], None, 16), cell_rows([1, 1])), "budget")
    assert ax.get_xlabel() == "Response budget (tokens)"
    assert list(ax.lines[0].get_ydata()) == [0, 0.5, 1]


def test_the_heat_map_holds_each_cell_and_leaves_gaps():
    ax = drawn(table(cell_rows([0, 0], 8, 4), cell_rows([1, 0], 8), cell_rows([1, 1])), "heatmap")
    assert ax.images[0].get_array().tolist() == [[0, None], [0.5, 1]]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["4", "unlimited"]


def test_the_problem_map_is_sorted_and_marks_what_turned_wrong():
    ax = drawn(table(cell_rows([0, 1, 1, 0], 8), cell_rows([1, 0, 1, 0])), "problems")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["p2", "p0", "p1", "p3"]
    assert ax.images[0].get_array().tolist() == [[1, 1], [0, 1], [1, 0], [0, 0]]
    assert list(ax.lines[-1].get_ydata()) == [3]


def test_outcomes_stack_to_one_and_agree_with_the_summary():
    samples = reasoner(response=(64,), problems=40, max_tokens=1500)
    summary = summarize(samples, warn=False)
    shares = {bars.get_label(): bars.datavalues for bars in drawn(samples, "outcomes").containers}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["right"] + shares["right after a cut"] == pytest.approx(summary["accuracy"].to_numpy())
    assert shares["no answer"] + shares["ran into max_tokens"] == pytest.approx(summary["unanswered"].to_numpy())


def test_a_ragged_run_is_drawn_on_the_problems_that_its_cells_share():
    samples = table(cell_rows([1] * 40, 8), cell_rows([1] * 40 + [0] * 20))
    outcomes, problems = drawn(samples, "outcomes"), drawn(samples, "problems")
    assert "40 problems × 1 sample, shared by all cells" in outcomes.caption
    assert all(bars.get_label().startswith("right") for bars in outcomes.containers)
    assert problems.images[0].get_array().tolist() == [[1, 1]] * 40


def test_lengths_hold_every_sample(run, summary):
    for xscale in ("log", "linear"):
        right, wrong = drawn(run, "lengths", thinking=512, part="total", xscale=xscale).containers
        accuracy = summary["accuracy"][3]
        assert (right.datavalues.sum(), wrong.datavalues.sum()) == pytest.approx((accuracy, 1 - accuracy))
    assert labelled(drawn(run, "spread"), "mean").get_ydata() == pytest.approx(summary["total_tokens"].to_numpy())


def test_boxes_hold_the_quartiles(run):
    lengths = run.samples.query("thinking_budget == 512")["total_tokens"]
    box = drawn(run, "spread").patches[3].get_path().vertices[:, 1]
    assert (box.min(), box.max()) == pytest.approx(tuple(lengths.quantile([0.25, 0.75])))


@pytest.mark.parametrize("kind", ["outcomes", "lengths"])
def test_stacked_neighbours_differ_in_grey(kind):
    ax = drawn(reasoner(response=(64,), problems=40, max_tokens=1500), kind)
    greys = [np.dot(bars[0].get_facecolor()[:3], [0.299, 0.587, 0.114]) for bars in ax.containers]
    assert len(greys) == {"outcomes": 6, "lengths": 2}[kind]
    assert np.abs(np.diff(greys)).min() > 0.15


def test_votes_branch_from_the_curve(run):
    expected = sample_more(run.samples).query("thinking_budget == 256")[["total_tokens", "pass_at_k"]]
    ax = drawn(run, "votes", thinking=256, metric="pass_at_k")
    assert labelled(ax, "k samples at 256").get_xydata() == pytest.approx(expected.to_numpy())
    shortest = sample_more(run.samples).query("thinking_budget == 256")[["shortest_of_k_tokens", "shortest_of_k"]]
    ax = drawn(run, "votes", thinking=256)
    assert labelled(ax, "shortest_of_k").get_xydata() == pytest.approx(shortest.to_numpy())
    assert legend_of(ax.get_legend())[-2:] == ["majority vote", "the shortest of k"]


@pytest.fixture(scope="module")
def crowded():
    samples = reasoner([*range(0, 2900, 100), None], (64, None), (AWKWARD, "vllm", "off"), 12, 2, max_tokens=900)
    samples["problem_id"] = AWKWARD + samples["problem_id"]
    return Scores.of(as_run(samples, complete=False, note=f"Demo {AWKWARD}", model={"name": AWKWARD}))


@pytest.mark.parametrize("kind", KINDS)
def test_thirty_budgets_with_every_caveat_and_awkward_text_draw_without_overlap(crowded, kind):
    ax = plot(crowded, kind)
    ax.figure.draw_without_rendering()
    for caveat in (f"Demo {AWKWARD}", "Partial run", "ran into max_tokens, which"):
        assert caveat in words(ax)
    texts = [text for text in (*ax.texts, ax.xaxis.label, ax.yaxis.label, ax._left_title) if text.get_text()]
    assert_apart_and_on_the_page(ax.figure, [*ticks_of(ax), *texts, *filter(None, [ax.get_legend()])])
    assert "(tokens)" in ax.get_xlabel() or "Tokens" in ax.get_xlabel()


@pytest.mark.parametrize("kind", KINDS)
def test_the_smallest_runs_draw(kind):
    one = cell_rows([0], 0, thinking_tokens=0, response_tokens=0, total_tokens=0)
    apart = table(cell_rows([1, 1], 8)[:1], cell_rows([1, 1])[1:])
    for samples, said in [
        (one, "1 problem × 1 sample"),
        (cell_rows([1, 1], rule="off"), "no thinking"),
        (apart, "1 problem"),
        (one[:0], "No figures yet"),
    ]:
        ax = drawn(as_run(samples, note="Demo"), kind)
        ax.figure.draw_without_rendering()
        assert said in words(ax)
        assert "Demo" in words(ax)


def test_chinese_renders_without_a_missing_glyph():
    if cjk_family() is None:
        pytest.skip("no CJK font is installed")
    samples = table(cell_rows([1], 8, rule="预算"), cell_rows([1])).assign(problem_id="第一题")
    for kind in ("tokens", "problems"):
        stream = io.BytesIO()
        save_chart(as_run(samples, note="演示模型", model={"name": "通义千问"}), stream, kind)  # A missing glyph warns.
        assert stream.getvalue().startswith(b"\x89PNG")


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_saving_repeats_and_leaves_nothing_behind(tmp_path, suffix, start):
    before = dict(mpl.rcParams)
    paths = [tmp_path / "new" / f"{name}.{suffix}" for name in "ab"]
    for path in paths:
        save_chart(cell_rows([1, 0]), path, dpi=50)
    assert paths[0].read_bytes().startswith(start)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert plt.get_fignums() == []
    assert dict(mpl.rcParams) == before


def test_a_table_or_a_display_does_not_wait_for_matplotlib():
    code = "import sys, thinklab.views.display; print('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("options", "field", "message"),
    [
        ({"kind": "pie"}, "kind", "'heatmap'"),
        ({"kind": "heatmap", "by": "level"}, "by", "no option 'by'"),
        ({"rule": "vllm"}, "rule", "'operator'"),
        ({"kind": "outcomes", "response": 7}, "response", "budgets here: None"),
        ({"kind": "lengths", "part": "reply"}, "part", "'response'"),
        ({"xscale": "logit"}, "xscale", "'linear'"),
        ({"by": "problem_id"}, "by", "41 curves"),
        ({"tolerance": 5}, "tolerance", "two points"),
        ({"ax": [1]}, "ax", "one matplotlib Axes"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_no_figure(options, field, message):
    with pytest.raises(InputError, match=message) as refusal:
        plot(cell_rows([1] * 41), **options)
    assert refusal.value.field == field
    assert plt.get_fignums() == []


def test_bad_runs_and_paths_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="shows one run"):
        plot([run, run], "heatmap")
    with pytest.raises(InputError, match="no run to plot"):
        plot([])
    with pytest.raises(InputError, match=r"\.png"):
        save_chart(run, tmp_path / "chart.docx")
    assert list(tmp_path.iterdir()) == []


def test_the_points_of_seven_rules_can_be_told_apart():
    kinds = ("operator", "vllm", "sglang", "llamacpp", "processor", "qwen", "operator(inject='</think>')")
    samples = reasoner((500, 2400, None), rules=(*kinds, "off"), problems=20, samples=1)
    samples["total_tokens"] += 4 * samples["rule"].map({kind: place for place, kind in enumerate(kinds)}).fillna(
        0
    ).astype(int)
    ax = plot(samples, tolerance=None)
    [inset], curves = (
        ax.child_axes,
        [line for line in ax.lines if line.get_linestyle() == "-" and line.get_marker() != "None"],
    )
    assert legend_of(ax.get_legend())[6] == "hard cut with the bare marker"
    assert len({line.get_marker() for line in curves}) == len({line.get_color() for line in curves}) == 7
    assert {line.get_markerfacecolor() for line in curves} == {"none"}
    ax.figure.draw_without_rendering()
    points = np.concatenate([line.get_xydata() for line in curves])
    assert not inset.bbox.count_contains(ax.transData.transform(points))
    assert inset.bbox.count_contains(inset.transData.transform(points)) >= 7
    zoom = np.ptp(inset.transData.transform(points), axis=0) / np.ptp(ax.transData.transform(points), axis=0)
    assert zoom.min() >= 1.5

    ax = plot(samples, "budget", tolerance=None)
    places = np.sort(
        [ax.transData.transform(labelled(ax, name).get_xydata())[0, 0] for name in ("hard cut", "vLLM's cut")]
    )
    assert np.diff(places) > 5  # pixels
