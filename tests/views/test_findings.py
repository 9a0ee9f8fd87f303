"""How reports open, and reports by category, with two prices, and of a study."""

import json
import re

import pandas as pd
import pyarrow.parquet as pq
import pytest

import thinklab as tl
from tests.charts.helpers import drawn, legend_of
from tests.views.readers import (
    SUFFIXES,
    chart_words,
    compiled,
    pdf_text,
    read,
    rows,
    terms,
    text_of,
)
from tests.views.stored import HOSTILE, NOTE, store
from thinklab.cli import main
from thinklab.errors import InputError
from thinklab.runs.settings import BY_CHAT
from thinklab.views.report import contents, write_report

pytestmark = [
    pytest.mark.usefixtures("no_charts"),
    pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning"),
]
FIGURES = contents.figures  # which no_charts replaces
PRICE = {"input": 500, "output": 2000}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The quick model needs half the thinking of the slow one."""
    folder, sizes = tmp_path_factory.mktemp("runs"), {"few": 40, "many": 60}
    return {
        (model, dataset): store(folder / f"{model}-{dataset}", problems=size, samples=1, length=length)
        for model, length in (("slow", 40), ("quick", 20))
        for dataset, size in sizes.items()
    }


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_a_report_gives_the_answer_first_and_once_and_defines_its_terms(plain, tmp_path, suffix):
    text, headline = text_of(plain.report(tmp_path / f"report{suffix}")), "Recommended: thinking limited to 20 tokens"
    places = [text.index(words) for words in (headline, "It saves", "tolerance of 2 points", "Request for")]
    assert places == sorted(places)
    assert text.count(headline) == text.count("It saves") == 1
    assert "to lose at most 2 points against the baseline" in text
    assert "early exit" not in text.lower()


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_a_report_of_two_runs_opens_with_the_better(runs, tmp_path, suffix):
    text = text_of(write_report({"old": runs["slow", "many"], "new": runs["quick", "many"]}, tmp_path / f"r{suffix}"))
    assert text.index("new is more accurate than old by") < text.index("tolerance of 2 points")


def test_the_settings_in_which_runs_differ_come_first(tmp_path):
    runs = [store(tmp_path / name, problems=2, system=name, seed=seed) for seed, name in enumerate(["a", "b"])]
    differing = read(write_report(runs, tmp_path / "report.html")).select_one("#settings dl")
    assert {row.dt.text: [value.text for value in row("dd")] for row in differing("div")} == {
        "seed": ["a: 0", "b: 1"],
        "system": ["a: a", "b: b"],
        "tokens generated": [f"{run.name}: {run.cost.generated_tokens}" for run in runs],
        "tokens of a run per cell": [f"{run.name}: {run.cost.per_cell_tokens}" for run in runs],
    }


def test_a_report_of_several_rules_compares_them_after_its_advice(tmp_path):
    soup = read(store(tmp_path / "run", rules=["operator", "vllm", "off"]).report(tmp_path / "report.html"))
    assert terms(soup)["vLLM's cut"].endswith("as in vLLM. In code it is the rule vllm")
    assert terms(soup)["No thinking"].startswith("the prompt turns the thinking off")
    [advice], [verdict] = (soup.select(f"#{section} .finding h2") for section in ("finding", "comparisons"))
    assert "thinking limited to 20 tokens" in advice.text
    assert verdict.text == "These problems cannot tell whether vLLM's cut or hard cut is better"


def test_latex_offers_each_server_and_continues_no_table_for_one_row(tmp_path):
    run = store(tmp_path / "run", problems=1, samples=1, thinking=[*range(32), None])
    source = run.report(tmp_path / "table.tex").read_text()
    assert source.count("Request for") == len(run.recommend().offers) > 1
    assert "continued" not in source


def test_by_gives_each_category_its_figures_and_its_request(plain, tmp_path):
    main(["report", str(plain.path), "--by", "level", "-o", str(tmp_path / "report.html")])
    soup, mix = read(tmp_path / "report.html"), plain.recommend(by="level")
    assert mix.lead in soup.article.text
    assert [json.loads(each.text) for each in soup.select(".server[open] pre")] == list(mix.requests.values())[:1]
    means = (
        plain.samples.groupby(["level", "cell"], sort=False)["correct"]
        .mean()
        .sort_index(level=0, kind="stable", sort_remaining=False)
    )
    assert [row[1] for row in rows(soup.select("#cells table")[1])] == [f"{share:.1%}" for share in means]
    assert [heading.text for heading in soup.select(".rule")][-1] == "level = 1, no thinking"


def test_by_marks_each_categorys_cell_in_a_table_and_gets_a_chart(plain, tmp_path, monkeypatch):
    frame = pd.read_csv(plain.report(tmp_path / "report.csv", by="level", tolerance=0.3))
    mix = plain.recommend(0.3, by="level")
    chosen = mix.cells.values()
    assert frame.loc[frame["recommended"], "thinking_budget"].tolist() == [cell.thinking_budget for cell in chosen]
    assert frame["accuracy"].tolist() == pytest.approx(plain.summary(by="level")["accuracy"].tolist())
    monkeypatch.setattr(contents, "figures", FIGURES)
    figures = read(write_report({"a": plain, "b": plain}, tmp_path / "report.html", by="level"))("figure")
    charts = {figure.figcaption.text: chart_words(figure.img) for figure in figures}
    assert [heading for heading in charts if "level" in heading] == ["a: Accuracy by level", "b: Accuracy by level"]
    assert "level" in charts["a: Accuracy by level"]
    assert not any("recommended" in words.lower() for words in charts.values())  # None marks a rival of the mix.


def test_by_keeps_to_the_mix_where_a_second_search_would_certify_more(tmp_path):
    """Taking the better of the two would be wrong more often than once in twenty."""
    run = store(tmp_path / "run", problems=5)
    tolerance = run.recommend().certifiable_tolerance
    assert read(run.report(tmp_path / "report.html", tolerance=tolerance)).select(".certain")
    assert not read(run.report(tmp_path / "report.html", tolerance=tolerance, by="level")).select(".certain")


def test_by_says_so_where_one_budget_saves_more(plain, tmp_path):
    soup = read(plain.report(tmp_path / "report.html", tolerance=0.45, by="level"))
    assert soup.h2.text == "A budget for each level does not pay here: one for all saves more"
    requests = [json.loads(request.text) for request in soup.select(".server[open] pre")]
    assert requests == list(plain.recommend(0.45, by="level").requests.values())
    assert len(requests) == 2


def test_a_bad_by_is_refused(plain, tmp_path):
    with pytest.raises(InputError, match="'topic' is not a column"):
        plain.report(tmp_path / "report.tex", by="topic")


def test_both_prices_reach_the_tables_and_the_charts(tmp_path, monkeypatch):
    run = store(tmp_path / "run", problems=4)
    with pytest.raises(InputError, match="prompt_tokens"):
        run.report(tmp_path / "report.csv", price=PRICE)
    run.samples["prompt_tokens"] = 100
    for table in ("summary", "samples"):
        frame = pd.read_parquet(run.report(tmp_path / "report.parquet", price=PRICE, table=table))
        assert frame["cost"].tolist() == pytest.approx((0.05 + frame["total_tokens"] * 0.002).tolist())
        assert frame["cell"][0] == "operator, thinking 0"
    costs = [row[-1] for row in rows(read(run.report(tmp_path / "report.html", price=PRICE)).table)]
    assert costs == [f"{50 + 2 * tokens:.2f}" for tokens in run.summary()["total_tokens"]]
    run.samples.loc[run.samples["thinking_budget"].isna(), "prompt_tokens"] = 1
    run.samples.loc[run.samples["thinking_budget"].notna(), "prompt_tokens"] = 10**6
    assert run.recommend(0.9).thinking_budget is not None
    assert run.recommend(0.9, price=PRICE).thinking_budget is None
    monkeypatch.setattr(contents, "figures", lambda report: FIGURES(report)[:1])
    priced, unpriced = (
        chart_words(read(run.report(tmp_path / "report.html", tolerance=0.9, price=price)).img)
        for price in (PRICE, None)
    )
    assert (run.recommend(0.9, price=PRICE).certified, run.recommend(0.9).certified) == (False, True)
    assert ("best estimate" in priced, "recommended" in priced) == (True, False)
    assert ("best estimate" in unpriced, "recommended" in unpriced) == (False, True)


@pytest.mark.slow
def test_a_study_is_one_table_and_one_figure_in_latex(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "figures", FIGURES)
    source = tl.Study(runs).report(tmp_path / "table.tex", title="τ ≤ 2").read_text("utf-8")
    assert (source.count(r"\begin{tabular}"), source.count(r"\includegraphics")) == (1, 1)
    text = pdf_text(compiled(tmp_path, options="twocolumn"))
    assert all(part in text for part in ("τ ≤ 2", "quick is more accurate than slow", "Average", NOTE))


@pytest.mark.slow
def test_a_long_study_of_many_datasets_fits_the_width_of_a_paper(tmp_path):
    run = store(tmp_path / "run", problems=2, samples=1, thinking=[*range(55), None], rules=["vllm"])
    tl.Study({("model", f"dataset number {n}"): run for n in range(6)}).report(tmp_path / "table.tex")
    assert pdf_text(compiled(tmp_path), "-raw").count("dataset number 5 Average") == 2


def test_the_average_in_a_studys_page_is_the_mean_of_its_datasets(runs, tmp_path):
    soup = read(tl.Study(runs).report(tmp_path / "report.html", price=1000))
    [table] = soup.select("#cells table")
    own = [runs["slow", name].samples.query("thinking_budget == 20") for name in ("few", "many")]
    shares, tokens = ([each[name].mean() for each in own] for name in ("correct", "total_tokens"))
    row = [cell.lstrip("★†") for cell in rows(table)[2]]
    assert row[:4] == ["20", *(f"{100 * share:.1f}" for share in (*shares, sum(shares) / 2))]
    assert row[-1] == f"{sum(tokens) / 2:.2f}"
    assert len(soup.select("#deploy .server[open] .request")) == 4


def test_a_studys_data_have_the_models_the_datasets_and_the_average(runs, tmp_path):
    study = tl.Study(runs)
    frame = pd.read_parquet(path := study.report(tmp_path / "report.parquet", by="level", price=1e6))
    summary = study.summary(by="level")
    for name in ("model", "dataset", "level", "cell", "accuracy", "ci_low"):
        assert frame[name].tolist() == summary[name].tolist()
    assert frame["cost"].tolist() == pytest.approx(summary["total_tokens"].tolist())
    assert frame.groupby("dataset")["recommended"].sum().to_dict() == {"average": 0, "few": 4, "many": 4}
    assert json.loads(pq.read_schema(path).metadata[b"thinklab"])["verdicts"][0].startswith("quick")
    samples = pd.read_csv(study.report(tmp_path / "samples.csv", table="samples"))
    assert samples.groupby(["model", "dataset"]).size().to_dict() == {
        key: len(run.samples) for key, run in runs.items()
    }


@pytest.fixture
def gappy(runs, empty, monkeypatch):
    """A study with gaps, and with markup in its names."""
    monkeypatch.setattr(contents, "figures", FIGURES)
    return tl.Study({("a", HOSTILE): runs["slow", "few"], ("a", "many"): empty, ("b", HOSTILE): runs["quick", "few"]})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_study_with_gaps_and_markup_in_its_names_has_a_report(gappy, tmp_path, suffix):
    path = gappy.report(tmp_path / f"table{suffix}")
    assert "b has no average" in (" ".join(pd.read_parquet(path)["note"]) if suffix == ".parquet" else text_of(path))
    if suffix in (".html", ".md"):
        assert not read(path).select("script, #pwned")
        assert len(read(path)("img")) == 1


@pytest.mark.slow
def test_such_a_study_compiles_with_its_long_caption(gappy, tmp_path):
    gappy.report(tmp_path / "table.tex")
    printed = pdf_text(compiled(tmp_path))
    assert "\\input{nowhere}" in printed
    assert "Notes to Figure 1" in printed


def test_the_command_makes_a_study_of_folders(tmp_path):
    names = {"think_start": "<think>", "think_end": "</think>"}
    folders = [str(store(tmp_path / name, problems=2, model={"name": name, **names}).path) for name in "ab"]
    main(["report", *folders, "--study", "-o", str(tmp_path / "study.csv")])
    frame = pd.read_csv(tmp_path / "study.csv")
    assert set(frame["model"] + " " + frame["dataset"]) == {"a sums", "a average", "b sums", "b average"}


def test_a_report_says_what_one_label_injected_in_each_run(tmp_path):
    old = store(tmp_path / "old", problems=4)
    new = store(tmp_path / "new", problems=4, injected={"operator": "\n</think>\n\n"})
    served = store(tmp_path / "served", problems=4, model={"name": "served", "requests": BY_CHAT})

    def injected(runs):
        return terms(read(write_report(runs, tmp_path / "report.html"))).get("Hard cut injects")

    assert (injected(old), injected(served)) == ('"</think>"', None)
    assert injected([old, new, served]) == r'"</think>" in old; "\n</think>\n\n" in new'
    study = tl.Study({"old": old, "new": new})
    assert "Hard cut injects" in study.report(tmp_path / "study.tex").read_text()
    about = json.loads(pq.read_schema(study.report(tmp_path / "study.parquet")).metadata[b"thinklab"])
    assert [run["injected"]["operator"] for run in about["runs"].values()] == ["</think>", "\n</think>\n\n"]


def test_runs_in_folders_of_a_sweeps_choosing_are_named_by_what_differs(tmp_path):
    runs = [
        store(tmp_path / f"made-up-sums-{digest}", problems=4, sampling={"temperature": temperature})
        for digest, temperature in (("0a1b2c3d", 0.6), ("ffff0000", 1.5))
    ]
    names = ["made-up, temperature 0.6", "made-up, temperature 1.5"]
    soup = read(write_report(runs, tmp_path / "report.html"))
    assert [name.text for name in soup.select(".finding .name")] == names
    assert "0a1b2c3d" not in soup.text.replace(soup.select_one("#settings").text, "")
    assert "0a1b2c3d" in soup.select_one("#settings").text
    assert legend_of(drawn(runs).get_legend())[:2] == names
    assert set(pd.read_csv(write_report(runs, tmp_path / "report.csv"))["run"]) == {run.name for run in runs}


def test_each_server_that_can_deploy_the_advice_gets_its_request(plain, tmp_path):
    best, soup = plain.recommend(), read(plain.report(tmp_path / "report.html"))
    assert list(best.offers) == ["fastdeploy", "thinklab", "vllm", "sglang", "llamacpp"]
    for (name, offer), shown in zip(best.offers.items(), soup.select(".server"), strict=True):
        named = plain.recommend(server=name)
        assert (named.cell, named.request, list(named.offers)) == (best.cell, offer.request, [name])
        assert json.loads(shown.pre.text) == named.request
        for note in named.notes:
            place = shown.text + " ".join(line.text for line in soup.select("#deploy > p"))
            assert note.code in ("server", "cells_left_out") or all(
                part in place for part in (note.text, *note.commands)
            )
    assert "The setting is thinking limited to 20 tokens, sampled with temperature 0.6" in soup.text
    assert "Ollama cannot do that" in soup.text


def test_a_price_has_its_currency_and_one_precision(plain, tmp_path):
    main(["report", str(plain.path), "--price", "output=30,currency=EUR", "-o", str(tmp_path / "report.html")])
    soup = read(tmp_path / "report.html")
    assert re.search(r"cost 0\.\d\d EUR instead of 1\.\d\d EUR, at 30 EUR per million", soup.article.text)
    assert soup.select("thead th")[-1].text == "Cost (EUR)"
    assert {len(row[-1].partition(".")[2]) for row in rows(soup.table)} == {2}


def test_no_table_shows_a_missing_value_as_code_or_an_interval_with_two_precisions(hostile):
    study, check = tl.Study({"a": hostile, "b": hostile}), tl.check(hostile, hostile)
    tables = [hostile.samples, hostile.summary(), hostile.efficiency(), hostile.sample_more(), check.table]
    for table in [*tables, study.summary(), hostile.samples.groupby("predicted", dropna=False)[["seed"]].max()]:
        assert not re.search(r"\bnan\b|<NA>|&lt;NA", table.to_string() + table._repr_html_(), re.IGNORECASE)
    shown = hostile.summary()[["accuracy", "ci_low", "ci_high"]].assign(accuracy=0.5)
    assert {len(digits) for digits in re.findall(r"\.(\d+)", repr(shown))} == {3}
    assert {len(digits) for digits in re.findall(r"\.(\d+)", repr(shown.round(2)))} == {2}
