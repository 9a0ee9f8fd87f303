import errno
import os
import re
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

import thinklab as tl
from tests.views.readers import SUFFIXES, chart_words, pdf_text, read, rows, text_of
from tests.views.stored import NOTE, store
from thinklab.cli import main
from thinklab.errors import InputError, ThinklabError
from thinklab.views.report import DOCUMENT_FORMATS, html, write_report
from thinklab.views.report.document import Finding

pytestmark = pytest.mark.usefixtures("main_chart_only")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_page_gives_the_finding_first_and_figures_that_the_samples_bear_out(plain, tmp_path):
    soup = read(plain.report(tmp_path / "new" / "report.html", price=2000, title="Sums"))
    assert [section["id"] for section in soup("section")] == [
        "finding",
        "deploy",
        "cells",
        "terms",
        "traces",
        "settings",
    ]
    assert (soup.h1.text, soup.h2.text) == ("Sums", "Recommended: thinking limited to 20 tokens")
    assert '"reasoning_max_tokens": 20' in soup.select_one(".request").text
    samples = plain.samples.fillna({"thinking_budget": 999})
    means = samples.groupby(["rule", "thinking_budget"], sort=False)[["correct", "total_tokens"]].mean()
    table = rows(soup.table)
    assert [row[0] for row in table] == ["0", "8", "★ 20", "unlimited", "off"]
    assert [(row[1], row[5]) for row in table] == [(f"{right:.1%}", f"{tokens:.0f}") for right, tokens in means.values]
    assert f"1,000 requests cost {2 * means['total_tokens'].iloc[2]:.2f} USD" in soup.article.text
    assert all(words in chart_words(soup.img) for words in ("Accuracy (%)", "Tokens used"))
    assert tl.__version__ in soup.select_one("#settings").text


def test_the_tolerance_decides_the_finding(plain, tmp_path):
    assert "Recommended: thinking turned off" in plain.report(tmp_path / "r.tex", tolerance=0.9).read_text()


@pytest.mark.usefixtures("no_charts")
def test_sample_traces_are_the_stored_outputs_with_true_tags(plain, tmp_path):
    examples = read(plain.report(tmp_path / "report.html")).select(".example")
    assert len({example.bdi.text for example in examples}) == len(examples) == 18
    for example in examples:
        problem, sample = example.bdi.text, int(example.select_one(".quiet").text.split()[1])
        assert ("is-turned" in example["class"]) == (int(problem[1:]) % 6 == 5)
        assert ("is-leaked" in example["class"]) == (int(problem[1:]) % 5 == 4)
        for tab, budget in enumerate([0, 8, 20, None]):
            [output] = example.select(f'.output > div[data-tabs="{tab}"]')
            completion = plain.completion(problem, sample, budget)
            assert "".join(s.text for s in output.select("span:not(.cut)")) == "".join(s.text for s in completion.spans)
            assert bool(output.select(".cut + .injected")) == (completion.thinking_end == "budget")


def test_several_runs_are_paired_and_their_settings_set_side_by_side(plain, empty, tmp_path):
    other = store(tmp_path / "plain", problems=60, length=48, seed=1)
    soup = read(write_report([plain, other, empty], tmp_path / "report.html"))
    assert [name.text for name in soup.select(".finding .name")] == ["plain", "plain (2)", "empty"]
    cells = soup.select_one("#cells")
    assert "Paired on 60 common problems. Their settings differ: seed." in cells.text
    assert rows(cells("table")[2])[1][:4] == ["8", "50.0%", "25.0%", "−25.0"]
    assert [value.text for value in soup.find("dt", string="seed").parent("dd")] == ["plain, empty: 0", "plain (2): 1"]
    assert "differ between runs" in soup.figcaption.text


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_a_run_with_no_samples_has_a_report_that_says_so(empty, tmp_path, suffix):
    text = text_of(empty.report(tmp_path / f"report{suffix}"))
    assert all(words in text for words in ("No samples yet", "0 of 12 problems", "Partial run"))


def test_a_run_with_no_samples_has_tables_with_no_rows(empty, tmp_path):
    path = empty.report(tmp_path / "report.parquet")
    for frame in (pd.read_parquet(path), pd.read_csv(empty.report(tmp_path / "report.csv"))):
        assert (len(frame), "accuracy" in frame) == (0, True)
    assert b"Partial run" in pq.read_schema(path).metadata[b"thinklab"]


TOKENS, OUTCOMES = "Accuracy against tokens used", "How the outputs ended"
LENGTHS = "Lengths of right and wrong outputs"
CHARTS = {  # each heading, and some words of its chart
    TOKENS: "Tokens used",
    "What each budget loses": "Difference (points)",
    "Thinking against response budget": "Response budget",
    OUTCOMES: "Samples (%)",
    LENGTHS: "median",
    "Accuracy by level": "level",
    "The thinking that each problem needs": "Samples right",
    "Think longer, or sample more?": "samples",
}


@pytest.mark.parametrize(
    ("shape", "headings"),
    [
        ({"problems": 1, "samples": 1, "thinking": [None], "rules": ["operator"]}, [TOKENS, OUTCOMES, LENGTHS]),
        ({"thinking": [None], "rules": ["off"]}, [TOKENS, OUTCOMES, LENGTHS]),
        ({"samples": 3, "response": [2, None]}, list(CHARTS)),
    ],
)
def test_charts_suit_the_shape_of_the_run(tmp_path, monkeypatch, shape, headings):
    monkeypatch.undo()
    text = pdf_text(store(tmp_path / "run", **shape).report(tmp_path / "report.pdf"), "-raw")
    assert re.findall("|".join(map(re.escape, CHARTS)), text) == headings
    # Each chart's own words follow its heading, and the run's note is on each.
    charts = re.split("|".join(map(re.escape, headings)), text.partition("Every cell")[0])[1:]
    for heading, chart in zip(headings, charts, strict=True):
        assert CHARTS[heading] in chart
        assert NOTE in chart


@pytest.mark.usefixtures("no_charts")
def test_long_traces_and_a_large_grid_stay_within_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(html, "_EXAMPLE_BYTES", 300_000)
    grid = {"thinking": [*range(100, 3000, 100), None], "response": [2, None], "rules": ["operator", "vllm", "qwen"]}
    run = store(tmp_path / "run", problems=6, samples=1, length=3000, **grid)
    soup = read(run.report(tmp_path / "report.html"))
    assert len(rows(soup.table)) == 180
    examples = soup.select(".example")
    assert 1 <= len(examples) < 6
    assert len(examples[0].select("input[type=radio]")) <= 62
    thinking = run.completion(examples[0].bdi.text).thinking
    tabs = [tab["value"] for tab in examples[0].select("input[type=radio]") if "unlimited" in tab.parent.text]
    shown = examples[0].select(f'.output :not(details)[data-tabs~="{tabs[0]}"] > .thinking')
    assert "".join(span.text for span in shown).strip() == thinking
    assert examples[0].text.count(thinking[:200]) == 1


@pytest.mark.usefixtures("no_charts")
def test_no_path_of_the_machine_gets_in(tmp_path):
    model = {"name": str(tmp_path / "weights" / "m.gguf"), "think_start": "<think>", "think_end": "</think>"}
    run = store(tmp_path / "run", model=model, traces={"models": ["C:\\Users\\me\\logged"]}, system="/no_think")
    for suffix in (".html", ".md", ".tex", ".csv", ".parquet"):
        assert os.fsencode(tmp_path.name) not in run.report(tmp_path / f"report{suffix}").read_bytes()
    values = [value.text for value in read(tmp_path / "report.html")("dd")]
    assert {"m.gguf", '["logged"]', "/no_think", "</think>"} <= set(values)
    assert run.settings["model"] == model


@pytest.mark.usefixtures("no_charts")
def test_a_regraded_run_shows_its_new_grades(tmp_path):
    run = store(tmp_path / "run", problems=2, thinking=[None]).regrade(lambda reply, answer: False)
    assert {verdict.text for verdict in read(run.report(tmp_path / "report.html")).select(".verdict")} == {"Wrong"}


@pytest.mark.parametrize("suffix", [".html", ".md", ".pdf", ".csv"])
def test_a_full_disk_loses_no_earlier_file(tmp_path_factory, tmp_path, monkeypatch, suffix):
    run = store(tmp_path_factory.mktemp("run"), problems=4)
    path = run.report(tmp_path / f"report{suffix}")
    before = files_in(tmp_path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(InputError, match="No space left"):
            run.report(path, tolerance=0.9)
    assert files_in(tmp_path) == before
    run.report(path)
    assert files_in(tmp_path) == before  # The same run gives the same bytes.


@pytest.mark.usefixtures("no_charts")
def test_a_run_whose_folder_is_gone_says_so(tmp_path):
    run = store(tmp_path / "run")
    shutil.rmtree(run.path)
    with pytest.raises(ThinklabError, match="has moved or lost files"):
        run.report(tmp_path / "report.html")
    assert not files_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("report.docx", {}, r"\.html, \.md"),
        (".", {}, "is a folder"),
        ("file/report.tex", {}, "Cannot write"),
        ("report.html", {"tolerance": 2}, "tolerance"),
        ("report.csv", {"price": "1", "table": "samples"}, "price"),
        ("report.html", {"title": 3}, "title"),
        ("report.csv", {"table": "rows"}, "'summary' or 'samples'"),
        ("report.html", {"table": "samples"}, r"\.csv or \.parquet"),
    ],
)
def test_bad_options_are_refused(plain, tmp_path, name, options, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        plain.report(tmp_path / name, **options)
    assert os.listdir(tmp_path) == ["file"]


def test_what_is_not_a_run_and_a_place_among_the_shards_are_refused(plain, tmp_path):
    for runs in ([], "folder", [plain.samples]):
        with pytest.raises(InputError, match="run"):
            write_report(runs, tmp_path / "report.html")
    with pytest.raises(InputError, match="run's own data"):
        plain.report(plain.path / "shards" / "summary.parquet")


@pytest.mark.usefixtures("no_charts")
def test_the_command_reports_on_a_real_sweep(demo, demo_data, tmp_path, capsys):
    rules = ["operator", "truncate", tl.Rule("processor", "Time is up.")]
    run = tl.sweep(demo, demo_data[:1], thinking=[12], rules=rules, max_tokens=48, out=tmp_path / "run", progress=False)
    main(["report", str(run.path)])
    assert capsys.readouterr().out.strip().endswith("report.html")
    soup = read(run.path / "report.html")
    assert "Demo model on synthetic problems" in soup.article.text
    operator, truncate, processor = soup.select(".output > div")
    assert operator.select_one(".cut + .injected").text == "\n</think>\n\n"
    assert truncate("span")[-1].text == "cut at 12 tokens"
    assert processor.select_one(".cut + .injected").text == "Time is up.</think>"


@pytest.mark.usefixtures("no_charts")
def test_a_new_format_is_one_function_and_one_line(plain, tmp_path, monkeypatch):
    def write(document, path):
        return {path: "\n".join(finding.headline for finding in document.blocks(Finding)).encode()}

    monkeypatch.setitem(DOCUMENT_FORMATS, ".txt", write)
    assert plain.report(tmp_path / "report.txt").read_text() == "Recommended: thinking limited to 20 tokens"


@pytest.mark.usefixtures("no_charts")
def test_a_report_without_traces_has_none_of_the_problems_text(plain, tmp_path):
    main(["report", str(plain.path), "--no-traces", "-o", str(tmp_path / "report.html")])
    assert not re.search(r"What is \d+ less|step\d", (tmp_path / "report.html").read_text())
    with pytest.raises(InputError, match="problems' text"):
        plain.report(tmp_path / "report.csv", table="samples", traces=False)
