"""How reports open, and reports by category, with two prices, and of a study."""

import json

import pandas as pd
import pyarrow.parquet as pq
import pytest
from matplotlib import pyplot as plt

import thinklab as tl
from tests.views.stored import HOSTILE, NOTE, store
from tests.views.test_formats import GITHUB, compiled, pdf_text
from tests.views.test_report import SUFFIXES, read, rows
from thinklab.cli import main
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.settings import BY_CHAT
from thinklab.views.formats.content import Report
from thinklab.views.formats.study import StudyReport
from thinklab.views.report import write_report

pytestmark = [
    pytest.mark.usefixtures("no_charts"),
    pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning"),
]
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


def text_of(path):
    if path.suffix == ".pdf":
        return pdf_text(path)
    if path.suffix == ".md":
        path.with_suffix(".html").write_text(GITHUB.render(path.read_text("utf-8")), "utf-8")
    return " ".join(
        (path.read_text("utf-8") if path.suffix == ".tex" else read(path.with_suffix(".html")).text).split()
    )


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_a_report_opens_with_units_and_defines_its_terms(plain, tmp_path, suffix):
    text = text_of(plain.report(tmp_path / f"report{suffix}"))
    assert text.index("With thinking limited to 20 tokens, the model generates") < text.index("Recommended: thinking")
    assert "to lose at most 2 points against the baseline" in text
    assert "Early exit:" not in text


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_a_report_of_two_runs_opens_with_the_better(runs, tmp_path, suffix):
    text = text_of(write_report({"old": runs["slow", "many"], "new": runs["quick", "many"]}, tmp_path / f"r{suffix}"))
    assert text.index("new is more accurate than old by") < text.index("the model generates")


def test_a_verdict_says_how_the_runs_differ(tmp_path):
    runs = [store(tmp_path / name, problems=2, system=name, seed=seed) for seed, name in enumerate(["a", "b"])]
    [verdict] = Report(runs, 0.02, None, None).verdicts
    assert verdict.facts == 'Compared with a, run b has system "b" instead of "a", seed 1 instead of 0.'


def test_a_report_of_several_rules_opens_with_them(tmp_path):
    soup = read(store(tmp_path / "run", rules=["operator", "vllm", "off"]).report(tmp_path / "report.html"))
    terms = dict(term.text.split(": ", 1) for term in soup.select(".terms li"))
    assert terms["Rule vllm"].endswith("as in vLLM.")
    assert terms["Rule off"] == "the prompt turns the thinking off."
    assert soup.h2.text == "These problems cannot tell whether rule vllm or rule operator is better"


def test_by_gives_each_category_its_figures_and_its_request(plain, tmp_path):
    main(["report", str(plain.path), "--by", "level", "-o", str(tmp_path / "report.html")])
    soup, mix = read(tmp_path / "report.html"), plain.recommend(by="level")
    assert mix.finding in soup.article.text
    assert [json.loads(each.text) for each in soup.select(".request pre")] == list(mix.labelled_requests.values())
    means = (
        plain.samples.groupby(["level", "cell"], sort=False)["correct"]
        .mean()
        .sort_index(level=0, kind="stable", sort_remaining=False)
    )
    assert [row[1] for row in rows(soup.select("#cells table")[1])] == [f"{share:.1%}" for share in means]
    assert [heading.text for heading in soup.select(".rule")][-1] == "level = 1, rule: off"


def test_by_marks_each_categorys_cell_in_a_table_and_gets_a_chart(plain, tmp_path, monkeypatch):
    frame = pd.read_csv(plain.report(tmp_path / "report.csv", by="level", tolerance=0.3))
    mix = plain.recommend(0.3, by="level")
    chosen = mix.cells.values()
    assert frame.loc[frame["recommended"], "thinking_budget"].tolist() == [cell.thinking_budget for cell in chosen]
    assert frame["accuracy"].tolist() == pytest.approx(plain.summary(by="level")["accuracy"].tolist())
    monkeypatch.undo()
    charts = Report([plain, plain], 0.02, None, None, by="level").charts()
    assert [chart.options["by"] for chart in charts if "by" in chart.options] == ["level"] * 2
    assert not any(chart.options.get("tolerance", chart.kind == "tokens") for chart in charts)  # none marks a rival


def test_by_keeps_to_the_mix_where_a_second_search_would_certify_more(tmp_path):
    """Taking the better of the two would be wrong more often than once in twenty."""
    run = store(tmp_path / "run", problems=5)
    tolerance = run.recommend().certifiable_tolerance
    assert Report(run, tolerance, None, None).opening[0].sure
    assert not Report(run, tolerance, None, None, by="level").opening[0].sure


def test_by_says_so_where_one_budget_saves_more(plain):
    mix = plain.recommend(0.45, by="level")
    [finding] = Report(plain, 0.45, None, None, by="level").opening
    assert finding.headline == "A budget for each level does not pay here: one for all saves more"
    assert list(map(json.loads, finding.requests.values())) == list(mix.labelled_requests.values())
    assert len(finding.requests) == 2


def test_a_bad_by_is_refused_and_a_needless_option_is_a_warning(plain, tmp_path):
    with pytest.raises(InputError, match="'topic' is not a column"):
        plain.report(tmp_path / "report.tex", by="topic")
    with pytest.warns(ThinklabWarning, match="no place for columns"):
        plain.report(tmp_path / "report.csv", columns="level")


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
    monkeypatch.undo()
    chart = Report(run, 0.9, PRICE, None).charts()[0]
    assert run.plot(chart.kind, **chart.options).caption == run.plot(tolerance=0.9, price=PRICE).caption
    assert run.plot(tolerance=0.9).caption != run.plot(tolerance=0.9, price=PRICE).caption
    plt.close("all")


def test_a_study_is_one_table_and_one_figure_in_latex(runs, tmp_path):
    source = tl.Study(runs).report(tmp_path / "table.tex", title="τ ≤ 2").read_text("utf-8")
    assert (source.count(r"\begin{tabular}"), source.count(r"\includegraphics")) == (1, 1)
    text = pdf_text(compiled(tmp_path, options="twocolumn"))
    assert all(part in text for part in ("τ ≤ 2", "quick is more accurate than slow", "Average", NOTE))


def test_a_long_study_of_many_datasets_fits_the_width_of_a_paper(tmp_path, monkeypatch):
    monkeypatch.setattr(StudyReport, "charts", lambda _: [])
    run = store(tmp_path / "run", problems=2, samples=1, thinking=[*range(55), None], rules=["vllm"])
    tl.Study({("model", f"dataset number {n}"): run for n in range(6)}).report(tmp_path / "table.tex")
    assert pdf_text(compiled(tmp_path), "-raw").count("dataset number 5 Average") == 2


def test_the_average_in_a_studys_page_is_the_mean_of_its_datasets(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(StudyReport, "charts", lambda _: [])
    soup = read(tl.Study(runs).report(tmp_path / "report.html", price=1000))
    [table] = soup.select("#cells table")
    own = [runs["slow", name].samples.query("thinking_budget == 20") for name in ("few", "many")]
    shares, tokens = ([each[name].mean() for each in own] for name in ("correct", "total_tokens"))
    row = [cell.lstrip("★†") for cell in rows(table)[2]]
    assert row[:4] == ["20", *(f"{100 * share:.1f}" for share in (*shares, sum(shares) / 2))]
    assert row[-1] == f"{sum(tokens) / 2:.2f}"
    assert len(soup.select("#runs .request")) == 4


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


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_study_with_gaps_and_markup_in_its_names_has_a_report(runs, empty, tmp_path, suffix):
    study = tl.Study({("a", HOSTILE): runs["slow", "few"], ("a", "many"): empty, ("b", HOSTILE): runs["quick", "few"]})
    path = study.report(tmp_path / f"table{suffix}")
    text = (
        " ".join(pd.read_parquet(path)["note"])
        if suffix == ".parquet"
        else path.read_text()
        if suffix == ".csv"
        else text_of(path)
    )
    assert "b has no average" in text
    if suffix in (".html", ".md"):
        assert not (soup := read(path.with_suffix(".html"))).select("script, #pwned")
        assert len(soup("img")) == 1
    if suffix == ".tex":
        assert "\\input{nowhere}" in (printed := pdf_text(compiled(tmp_path)))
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
    assert Report(old, 0.02, None, None).terms["Rule operator injects"] == '"</think>"'
    assert "Rule operator injects" not in Report(served, 0.02, None, None).terms
    both = Report([old, new, served], 0.02, None, None)
    assert both.terms["Rule operator injects"] == r'"</think>" in old; "\n</think>\n\n" in new'
    study = tl.Study({"old": old, "new": new})
    assert "Rule operator injects" in study.report(tmp_path / "study.tex").read_text()
    about = json.loads(pq.read_schema(study.report(tmp_path / "study.parquet")).metadata[b"thinklab"])
    assert [run["injected"]["operator"] for run in about["runs"].values()] == ["</think>", "\n</think>\n\n"]
