"""Each format is read back by a program that is not ours."""

import csv
import itertools
import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pandas as pd
import pyarrow.parquet as pq
import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import thinklab as tl
from tests.views.stored import CHINESE, HOSTILE, NOTE, store
from thinklab.errors import ThinklabWarning
from thinklab.views.charts import style
from thinklab.views.exact import Exact
from thinklab.views.formats import latex, markdown
from thinklab.views.formats.sheets import Sheets
from thinklab.views.markup import one_line
from thinklab.views.report import write_report

CAVEATS = [NOTE, "Partial run", "ran into max_tokens"]
GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])
pytestmark = pytest.mark.usefixtures("main_chart_only")


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def pdf_text(path, *options):
    done = subprocess.run([program("pdftotext"), *options, path, "-"], capture_output=True, text=True, check=True)
    assert not done.stderr
    return " ".join(done.stdout.split())


def compiled(folder, engine="pdflatex", options="", preamble=""):
    """The PDF of a paper that inputs the folder's table.tex, with only the packages that its first line asks for."""
    needs = (folder / "table.tex").read_text("utf-8").partition("\n")[0].removeprefix("% Needs ").rstrip(".")
    body = r"\begin{document}\listoftables\input{table}\end{document}"
    (folder / "paper.tex").write_text(rf"\documentclass[{options}]{{article}}{preamble}{needs}{body}")
    command = [program(engine), "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if missing := re.search(r"File `(.*\.sty)' not found", done.stdout):
        pytest.skip(f"this TeX has no {missing[1]}")
    assert done.returncode == 0, done.stdout
    assert not re.search(r"Overfull \\hbox|Float too large", done.stdout)
    return folder / "paper.pdf"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_markdown_renders_with_its_figures_and_only_our_markup(hostile, tmp_path):
    path = hostile.report(tmp_path / "my (first) report.md", title=HOSTILE)
    soup = BeautifulSoup(GITHUB.render(path.read_text("utf-8")), "html.parser")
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
    soup = BeautifulSoup(GITHUB.render(run.report(tmp_path / "report.md").read_text("utf-8")), "html.parser")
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
    assert style.cjk_family() is None or CHINESE in text.replace(" ", "")


def test_pdf_keeps_a_label_on_the_page_of_its_text():
    sheets = Sheets()
    sheets.space(700)
    sheets.exact(Exact("Request for level 1", "{\n" + "a\n" * 6 + "}"))
    assert [len(page.artists) for page in sheets._pages] == [0, 2]


def test_missing_glyphs_make_one_warning(empty, tmp_path, monkeypatch):
    monkeypatch.setattr(style, "cjk_family", lambda: None)
    with pytest.warns(ThinklabWarning, match="fonts-noto-cjk") as caught:
        empty.report(tmp_path / "report.pdf", title=CHINESE)
    assert len(caught) == 1


def test_latex_holds_no_command_of_the_users(hostile, tmp_path):
    text = hostile.report(tmp_path / "table.tex", title=HOSTILE).read_text("utf-8")
    assert all(latex.escape(caveat) in text for caveat in CAVEATS)
    assert not re.search(r"\\input|\\\(|\^\^|(?<!\\)\$x", text)
    assert [line for line in text.splitlines() if re.search(r"(?<!\\)%", line)] == text.splitlines()[:2]
    assert "xeCJK" in text.splitlines()[1]


@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_latex_compiles_and_prints_markup_as_it_was_written(plain, empty, tmp_path, columns):
    title = "[a] $x^2$ \\input{nowhere} 5% & #1 <b> a|b --c"
    long = store(tmp_path / "long", problems=3, thinking=[*range(29), None], rules=["operator", "vllm"])
    write_report([plain, long, empty], tmp_path / "table.tex", title=f"{title}\n", by="level", price=2)
    assert f"{title}." in pdf_text(
        compiled(tmp_path, options=columns, preamble=r"\usepackage[T1]{fontenc}\usepackage{lmodern}")
    )


def test_latex_prints_every_row_of_a_table_of_sixty_pages(tmp_path):
    shape = {"thinking": [*range(44), None], "response": [*range(1, 48), None], "rules": ["vllm"]}
    store(tmp_path / "run", problems=1, samples=1, **shape).report(tmp_path / "table.tex")
    text = pdf_text(compiled(tmp_path, options="twocolumn"), "-raw")
    printed = re.findall(r"(\d+|unlimited) (\d+|unlimited) [\d.]+% \[", text)
    sizes = [[*map(str, shape[name][:-1]), "unlimited"] for name in ("thinking", "response")]
    assert printed == list(itertools.product(*sizes))
    assert text.count("Table 1, continued") == 59


@pytest.mark.parametrize("engine", ["pdflatex", "xelatex"])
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
    pd.testing.assert_frame_equal(frame[list(hostile.samples)].astype(hostile.samples.dtypes), hostile.samples)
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
    monkeypatch.setattr("thinklab.views.formats.content.Chart.image", lambda chart, format: (b"figure", "A caption."))
    names = ["数学.tex", "代码.tex", "a b.tex", "a-b.tex"]
    texts = [tl.Study([plain]).report(tmp_path / name).read_text() for name in names]
    figures = {re.search(r"keepaspectratio\]\{([\w/.-]+)\}", text, re.ASCII)[1] for text in texts}
    assert len(figures) == len(names)
    assert all((tmp_path / figure).exists() for figure in figures)
    assert "a-b_figures/study.pdf" in figures
