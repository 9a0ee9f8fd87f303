import math
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import thinklab as tl
from tests.data.logs.helpers import imported, row
from tests.views.readers import chart_words
from tests.views.stored import CHINESE, NOTE, store
from thinklab.analysis.scores import Scores
from thinklab.errors import InputError
from thinklab.views.explorer.search import Search

pytest.importorskip("ipywidgets")


def parsed(html):
    return BeautifulSoup(html, "html.parser")


def listed(run, explorer):
    rows = run.samples.iloc[[position for _, position in explorer.samples.options]]
    return [(int(name[1:]), sample) for name, sample in zip(rows["problem_id"], rows["sample"], strict=True)]


def test_the_sliders_follow_one_sample_across_the_budgets(tmp_path):
    run = store(tmp_path / "run", response=(2, None))
    explorer = run.explore()
    explorer.samples.index = 5
    explorer.thinking.set_state({"index": 1})  # As the browser sends it.
    soup = parsed(explorer.trace.value)
    assert soup.p.text == "p2 · sample 1"
    assert soup.select_one(".output .thinking").text.strip() == run.completion("p2", 1, thinking=8).thinking
    assert [span["class"][0] for span in soup.select(".output span")] == [
        "marker",
        "thinking",
        "cut",
        "injected",
        "reply",
    ]
    assert [chip.text for chip in soup.select(".chip")] == ["✗ 0", "✗ 8", "✓ 20", "✓ unlimited"]
    assert (soup.select_one(".current").text, soup.select_one(".verdict").text) == ("✗ 8", "Wrong")
    assert "12 of 24 samples right" in explorer.status.value

    explorer.response.value = 2
    assert parsed(explorer.trace.value).select(".output span")[-1].text == "cut at response budget 2"
    explorer.rule.value = "off"
    assert explorer.thinking.disabled
    assert parsed(explorer.trace.value).p.text == "p2 · sample 1"
    assert not parsed(explorer.trace.value).select(".output .thinking")


@pytest.mark.parametrize(
    ("only", "thinking", "holds"),
    [
        ("wrong", 8, lambda index: index % 4 >= 2),
        ("turned wrong", math.inf, lambda index: index % 6 == 5),
        ("leaked", 8, lambda index: index % 5 == 4),
    ],
)
def test_a_filter_lists_what_the_made_up_model_was_built_to_do(plain, only, thinking, holds):
    explorer = plain.explore()
    explorer.only.value, explorer.thinking.value = only, thinking
    assert listed(plain, explorer) == [(index, sample) for index in range(120) if holds(index) for sample in (0, 1)]


def test_a_filter_opens_at_the_cell_with_the_most_matches(plain):
    explorer = plain.explore()
    explorer.only.value = "cut"
    assert "Listed: 0." in explorer.status.value
    assert explorer.trace.value == ""
    assert plain.explore("leaked").thinking.value == 20
    with pytest.raises(InputError, match="'turned wrong'"):
        plain.explore("turned")


def test_pages_and_search_reach_every_sample(plain):
    explorer = plain.explore()
    first = listed(plain, explorer)
    explorer.later.click()
    assert first + listed(plain, explorer) == [(index, sample) for index in range(120) for sample in (0, 1)]
    explorer.thinking.value = 8
    assert "page 2 of 2" in explorer.status.value
    explorer.search.value = "p1"
    assert listed(plain, explorer) == [(1, 0), (1, 1)]
    explorer.search.value = "LESS 14?"
    assert listed(plain, explorer) == [(7, 0), (7, 1)]


def test_a_sample_is_followed_into_cells_where_it_fails_the_filter(plain):
    explorer = plain.explore()
    explorer.thinking.value, explorer.search.value, explorer.only.value = 8, "p2", "wrong"
    explorer.search.value = ""
    explorer.thinking.value = math.inf  # where other problems are wrong
    soup = parsed(explorer.trace.value)
    assert soup.p.text == "p2 · sample 0 does not pass the filter in this cell"
    assert (soup.select_one(".current").text, explorer.samples.value) == ("✓ unlimited", None)
    explorer.thinking.value = 0
    assert parsed(explorer.trace.value).p.text == "p2 · sample 0"
    assert plain.samples.problem_id[explorer.samples.value] == "p2"
    explorer.thinking.value = math.inf
    explorer.samples.index = 0
    assert parsed(explorer.trace.value).p.text == "p5 · sample 0"


def test_search_ignores_spacing_and_the_shape_of_quotes(tmp_path):
    questions = ["Janet’s ducks lay 16 eggs.  She eats\nthree.", "Tom has\u00a0two."]
    run = imported([row(question) for question in questions], tmp_path / "run", thinking=None, response=None)
    explorer = run.explore()
    for sought, found in [("eggs. She eats three", 0), ("eggs.  she", 0), ("janet's", 0), ("has  two", 1)]:
        explorer.search.value = sought
        [(_, position)] = explorer.samples.options
        assert run.problems[run.samples.problem_id[position]].question == questions[found]


def test_a_long_turn_keeps_its_end_and_a_saved_copy_counts_what_it_leaves_out(tmp_path):
    said = [("user", "Notes. " * 2000 + "Read them."), ("assistant", "Yes."), ("user", "More. " * 5000 + "How many?")]
    messages = [{"role": role, "content": text} for role, text in [*said, ("assistant", "<think>Hm.</think>3")]]
    explorer = imported([{"messages": messages, "gold": "3"}], tmp_path / "run", thinking=None, response=None).explore()
    live, saved = (parsed(page)("dd") for page in (explorer.trace.value, explorer._repr_mimebundle_()["text/html"]))
    assert ["".join(span.text for span in turn.select(".text")) for turn in live] == [text for _, text in said]
    assert [(turn.text[-4:], len(turn.select(".gap"))) for turn in saved] == [("hem.", 1), ("Yes.", 0), ("any?", 1)]


def test_markup_stays_text_and_out_of_the_reach_of_mathjax(hostile):
    explorer = hostile.explore()
    for html in (explorer.trace.value, explorer.status.value, hostile._repr_html_()):
        soup = parsed(html)
        assert not soup.select("script, img:not(picture img), #pwned")
        assert CHINESE in soup.text
        assert all(text.find_parent(class_="mathjax_ignore") for text in soup(string=lambda text: "$x^2$" in text))
    for html in (explorer._repr_mimebundle_()["text/html"], hostile._repr_html_()):
        assert all(caveat in html for caveat in (NOTE, "Partial run", "ran into max_tokens"))


def test_an_empty_run_and_a_lost_folder_are_explained(empty, tmp_path):
    assert "No samples yet" in empty.explore().status.value
    assert "No samples yet" in empty._repr_html_()
    run = store(tmp_path / "run")
    explorer = run.explore()
    shutil.rmtree(run.path)
    explorer.samples.index = 3
    assert "has moved or lost files" in explorer.trace.value


def test_a_run_with_many_cells_displays_the_few_that_matter(tmp_path):
    run = store(
        tmp_path / "run", problems=120, samples=1, thinking=[*range(0, 58, 2), None], rules=["operator", "vllm"]
    )
    soup = parsed(run._repr_html_())
    assert f"Recommended: {run.recommend().in_words}" in soup.text
    assert soup.select_one(".starred td").text == f"★ {run.recommend().thinking_budget}"
    assert soup.find("td", string="baseline")
    assert len(soup("tr")) < 30
    assert "of 60 cells" in soup.text


@pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
@pytest.mark.parametrize("name", ["rules", "exits", "hosted", "imported", "partial"])
def test_search_finds_just_the_outputs_that_hold_the_text(name):
    run = tl.load_run(Path(__file__).parents[1] / "released" / "format-2" / name)
    keys = run.samples[["problem_id", "sample", "thinking_budget", "response_budget", "rule", "setting"]]
    outputs = ["".join(span.text for span in run.completion(*key).spans) for key in keys.itertuples(index=False)]
    texts = [
        " ".join(f"{run.problems[key].question} | {text}".lower().split())
        for key, text in zip(keys.problem_id, outputs, strict=True)
    ]
    search, longest = Search(run, Scores.of(run)), " ".join(max(outputs, key=len).split())
    for start in range(0, len(longest) - 12, len(longest) // 6):
        sought = longest[start : start + 12].strip()
        assert search.rows(sought.upper()).tolist() == [sought.lower() in text for text in texts]


def test_search_opens_at_a_cell_with_a_match_and_shows_it(plain):
    explorer = plain.explore(search="AND  so</think>")  # which only a leak holds
    assert {index % 5 for index, _ in listed(plain, explorer)} == {4}
    assert parsed(explorer.trace.value).mark.text == "and so</think>"
    explorer.thinking.value = math.inf
    assert "Listed: 0. Other cells have matches." in explorer.status.value


def test_a_notebook_shows_the_answer_the_chart_the_request_and_the_table(plain):
    html = plain._repr_html_()
    places = [html.index(part) for part in ("Recommended", "It saves", "<img", "Request for", "<table")]
    assert places == sorted(places)
    assert "Recommended" not in chart_words(parsed(html).img)
