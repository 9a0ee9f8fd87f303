"""Each format is read back by a program that is not ours."""

import csv
import itertools
import json
import re
from urllib.parse import unquote

import pandas as pd
import pyarrow.parquet as pq
import pytest
import typst
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

import thinklab as tl
from tests.views.readers import (
    GITHUB,
    compiled,
    pdf_text,
    pdf_words,
    pdftotext,
    read,
)
from tests.views.stored import CHINESE, HOSTILE, NOTE, store
from thinklab.views.markup import one_line
from thinklab.views.report import latex, markdown, pdf, write_report
from thinklab.views.report.document import Document, Requests, Section, ServerPart, Verbatim

CAVEATS = [NOTE, "Partial run", "ran into max_tokens"]
pytestmark = pytest.mark.usefixtures("main_chart_only")


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_markdown_renders_with_its_figures_and_only_our_markup(hostile, tmp_path):
    path = hostile.report(tmp_path / "my (first) report.md", title=HOSTILE)
    soup = read(path)
    assert soup.h1.text == one_line(HOSTILE)
    assert all(caveat in soup.text for caveat in CAVEATS)
    assert not soup.select("script, a, b, style")
    [image] = soup("img")
    assert (tmp_path / unquote(image["src"])).read_bytes().startswith(b"\x89PNG")
    assert len(soup.table("tr")) == 1 + 2 + 10
    assert not soup.select(".language-json")  # a partial run of so few problems has no advice


@pytest.mark.usefixtures("no_charts")
def test_markdown_holds_the_request_of_a_finished_run(tmp_path):
    run = store(tmp_path / "run", hostile=True, problems=10)
    soup = read(run.report(tmp_path / "report.md"))
    assert json.loads(soup.select_one(".language-json").text) == run.recommend().request
    assert not soup.select("script, a, b, style")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"\\`*_{}[]()<>#+-.!|$&~:;@ a1\n", "://", "www.", "&amp;"])).map("".join))
def test_any_text_survives_a_markdown_table(text):
    html = GITHUB.render(f"| a | b |\n| - | - |\n| {markdown.escape(text)} | end |")
    first, second = BeautifulSoup(html, "html.parser")("td")
    assert (first.text, second.text) == (one_line(text), "end")
    assert {tag.name for tag in first()} <= {"code"}
    assert not re.search(r"[$\\]|://", "".join(first(string=True, recursive=False)))  # Where MathJax looks.


def test_pdf_holds_the_finding_the_caveats_and_the_table_as_text(hostile, tmp_path):
    text = pdf_text(hostile.report(tmp_path / "report.pdf"))
    for expected in [*CAVEATS, hostile.recommend().headline, "$x^2$", "\\input{nowhere}", "baseline", "numpy"]:
        assert expected in text
    assert CHINESE in text.replace(" ", "") or not any("CJK" in family for family in typst.Fonts().families())


@pytest.mark.usefixtures("no_charts")
def test_pdf_shows_typst_markup_as_text(tmp_path):
    markup = '#panic("x") #read("document.json") ] ) */ // = a *b* _c_ `d` $e$ <f> @g \\u{41} ~ --- "h"'
    run = store(tmp_path / "run", problems=4, system=markup, note=markup)
    text = pdf_text(write_report({markup: run, "other": run}, tmp_path / "report.pdf", title=markup), "-raw")
    assert text.startswith(markup)
    assert f"system {markup}" in text


@pytest.mark.usefixtures("no_charts")
def test_long_words_and_wide_tables_stay_within_the_margins_of_the_pdf(hostile, tmp_path):
    path = write_report({"W" * 200: hostile, "ж" * 200: hostile}, tmp_path / "report.pdf", title="x" * 300, price=2)
    assert max(float(word["xmax"]) for word in pdf_words(path)) <= 595.3 - 48 + 3  # A comma may hang in the margin.


@pytest.mark.usefixtures("no_charts")
def test_every_page_of_the_pdf_ends_with_the_caveats(plain, tmp_path):
    pages = pdftotext(plain.report(tmp_path / "report.pdf"), "-layout").split("\f")[:-1]
    assert len(pages) > 1
    assert all(NOTE in " ".join(page.strip().splitlines()[-4:]) for page in pages)


def test_pdf_keeps_a_label_on_the_page_of_its_text(tmp_path):
    requests = [Verbatim(f"Request for level {level}", "{\n" + "a\n" * level + "}") for level in range(20)]
    document = Document("Title", [Section("deploy", "", [Requests("", [], [ServerPart("", requests)])])], [], {})
    [(path, content)] = pdf.write(document, tmp_path / "report.pdf").items()
    path.write_bytes(content)
    pages = pdftotext(path, "-raw").split("\f")[:-1]
    counts = [(page.count("Request for"), page.count("{"), page.count("}")) for page in pages]
    assert len(counts) > 1
    assert all(labels == starts == ends for labels, starts, ends in counts)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_chart_in_the_pdf_shows_svg_markup_as_text(tmp_path):
    note = '</text><image href="document.json"/> &amp; --> ]]>'
    run = store(tmp_path / "run", problems=4, note=f"{note} \uffff")
    assert note in pdf_text(run.report(tmp_path / "report.pdf"), "-raw").partition("Tokens used")[2][:900]


def test_chinese_in_a_pdf_warns_if_no_font_has_it(empty, tmp_path, monkeypatch):
    monkeypatch.setattr("thinklab.views.charts.text.cjk_family", lambda: None)
    with pytest.warns(tl.ThinklabWarning, match="fonts-noto-cjk") as caught:
        empty.report(tmp_path / "report.pdf", title=CHINESE)
    assert len(caught) == 1


def test_latex_holds_no_command_of_the_users(hostile, tmp_path):
    text = hostile.report(tmp_path / "table.tex", title=HOSTILE).read_text("utf-8")
    assert all(latex.escape(caveat) in text for caveat in CAVEATS)
    assert not re.search(r"\\input|\\\(|\^\^|(?<!\\)\$x", text)
    assert [line for line in text.splitlines() if re.search(r"(?<!\\)%", line)] == text.splitlines()[:2]
    assert "xeCJK" in text.splitlines()[1]


@pytest.mark.parametrize("columns", ["12pt,a5paper", "twocolumn"])
@pytest.mark.slow
def test_latex_compiles_and_prints_markup_as_it_was_written(plain, empty, tmp_path, columns):
    title = "[a] $x^2$ \\input{nowhere} 5% & #1 <b> a|b --c"
    long = store(tmp_path / "long", problems=3, thinking=[*range(29), None], rules=["operator", "vllm"])
    write_report([plain, long, empty], tmp_path / "table.tex", title=f"{title}\n", by="level", price=2)
    assert f"{title}." in pdf_text(
        compiled(tmp_path, options=columns, preamble=r"\usepackage[T1]{fontenc}\usepackage{lmodern}")
    )


@pytest.mark.slow
def test_latex_prints_every_row_of_a_table_of_fifty_pages(tmp_path):
    shape = {"thinking": [*range(44), None], "response": [*range(1, 48), None], "rules": ["vllm"]}
    store(tmp_path / "run", problems=1, samples=1, **shape).report(tmp_path / "table.tex")
    text = pdf_text(compiled(tmp_path, options="twocolumn"), "-raw")
    printed = re.findall(r"(\d+|unlimited) (\d+|unlimited) [\d.]+% \[", text)
    sizes = [[*map(str, shape[name][:-1]), "unlimited"] for name in ("thinking", "response")]
    assert printed == list(itertools.product(*sizes))
    assert text.count("Table 1, continued") == text.count("Thinking Response Accuracy") - 1 > 45


@pytest.mark.parametrize("engine", ["pdflatex", "xelatex"])
@pytest.mark.slow
def test_latex_compiles_with_any_character_in_a_title(empty, tmp_path, engine):
    symbols = "".join(
        map(chr, [*range(0xA1, 0x180), *range(0x391, 0x3CA), *range(0x2010, 0x2030), *range(0x2200, 0x2270)])
    )
    empty.report(tmp_path / "table.tex", title=f"τ ≤ x² Müller {CHINESE} Привет 🙂 {' '.join(symbols)}")
    compiled(tmp_path, engine)
    text = pdf_text(compiled(tmp_path, engine))  # only now is the list of tables read
    assert text.count("τ ≤ x2") == 2
    assert engine != "pdflatex" or "[U+1F642]" in text


@pytest.mark.parametrize("table", ["summary", "samples"])
def test_csv_holds_no_formula_and_every_caveat(hostile, tmp_path, table):
    rows = read_csv(hostile.report(tmp_path / "report.csv", table=table))
    assert len(rows) == (10 if table == "summary" else len(hostile.samples))
    for text in {*rows[0], *(text for row in rows for text in row.values())}:
        assert not text.lstrip().startswith(("=", "+", "-", "@")) or float(text) <= 0
    assert rows[0]["rule"] == f"'{HOSTILE}operator"
    assert all(caveat in row["note"] for row in rows for caveat in CAVEATS)


def test_csv_guards_each_start_of_a_formula_and_leaves_numbers(plain, tmp_path):
    guarded, kept = (
        ["=A1", "+A1", "-1+A1", "@A1", "\tx", "\r=A1", " =A1", "\n=A1", "＝A1"],
        ["-5", "-0.5", "+1e3", "a=b"],
    )
    run = store(tmp_path / "run", problems=13, samples=1, thinking=[None], rules=["operator"])
    run.samples["predicted"] = guarded + kept
    rows = read_csv(run.report(tmp_path / "report.csv", table="samples"))
    assert [row["predicted"] for row in rows] == [f"'{text}" for text in guarded] + kept


def test_parquet_gives_back_the_samples_unchanged(hostile, tmp_path):
    path = hostile.report(tmp_path / "report.parquet", table="samples", price=2, columns=f"{HOSTILE}level")
    frame = pd.read_parquet(path)
    pd.testing.assert_frame_equal(
        frame[list(hostile.samples)].astype(hostile.samples.dtypes), pd.DataFrame(hostile.samples)
    )
    assert frame["thinking_budget"].dtype == "Int64"
    assert frame["question"].tolist() == [hostile.problems[name].question for name in frame["problem_id"]]
    assert frame["cost"].tolist() == pytest.approx((frame["total_tokens"] * 2e-6).tolist())
    about = json.loads(pq.read_schema(path).metadata[b"thinklab"])
    assert about["runs"][hostile.name]["settings"] == hostile.settings


def test_the_summary_of_several_runs_marks_each_recommendation(plain, empty, tmp_path):
    frame = pd.read_parquet(write_report({"a": plain, "none": empty, "b": plain}, tmp_path / "report.parquet"))
    assert frame["accuracy"].tolist() == plain.summary()["accuracy"].tolist() * 2
    chosen = frame.loc[frame["recommended"], ["run", "thinking_budget", "certified"]]
    assert chosen.to_numpy().tolist() == [["a", 20, True], ["b", 20, True]]


def test_metadata_that_clashes_or_differs_in_type_is_kept(tmp_path):
    first, second = (store(tmp_path / name, problems=2, samples=1, thinking=[None], rules=["vllm"]) for name in "ab")
    first.samples = first.samples.assign(note=["mine", None], level=[1, 2], mixed=[1, "x"])
    options = {"table": "samples", "columns": ["note", "level", "mixed"]}
    frame = pd.read_parquet(write_report([first, second], tmp_path / "report.parquet", **options))
    assert frame[["problem_note", "level", "mixed"]].fillna("").to_numpy().T.tolist() == [
        ["mine", "", "", ""],
        ["1", "2", "0", "1"],
        ["1", "x", "", ""],
    ]
    assert set(frame["note"]) == {NOTE}


def test_studies_whose_names_latex_cannot_read_have_figures_of_their_own(plain, tmp_path, monkeypatch):
    monkeypatch.setattr("thinklab.views.report.document.Figure.image", lambda chart, format: (b"figure", "A caption."))
    names = ["数学.tex", "代码.tex", "a b.tex", "a-b.tex"]
    texts = [tl.Study([plain]).report(tmp_path / name).read_text() for name in names]
    figures = {re.search(r"keepaspectratio\]\{([\w/.-]+)\}", text, re.ASCII)[1] for text in texts}
    assert len(figures) == len(names)
    assert all((tmp_path / figure).exists() for figure in figures)
    assert "a-b_figures/study.pdf" in figures
