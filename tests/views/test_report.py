import base64
import errno
import os
import shutil

import pytest
from bs4 import BeautifulSoup

import thinklab as tl
from tests.views.stored import store
from thinklab.cli import main
from thinklab.errors import InputError, ThinklabError, ThinklabWarning
from thinklab.views.formats import page
from thinklab.views.formats.content import Report
from thinklab.views.report import write_report

SUFFIXES = [".html", ".md", ".pdf", ".tex", ".csv", ".parquet"]
pytestmark = pytest.mark.usefixtures("main_chart_only")


def read(path):
    return BeautifulSoup(path.read_text("utf-8"), "html.parser")


def rows(table):
    return [[cell.text for cell in row("td")] for row in table("tr") if row.td]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_page_gives_the_finding_first_and_figures_that_the_samples_bear_out(plain, tmp_path):
    soup = read(plain.report(tmp_path / "new" / "report.html", price=2000, title="Sums"))
    assert [section["id"] for section in soup("section")] == ["finding", "charts", "cells", "traces", "settings"]
    assert (soup.h1.text, soup.h2.text) == ("Sums", "Recommended: thinking 20")
    assert '"reasoning_max_tokens": 20' in soup.select_one(".request").text
    samples = plain.samples.fillna({"thinking_budget": 999})
    means = samples.groupby(["rule", "thinking_budget"], sort=False)[["correct", "total_tokens"]].mean()
    table = rows(soup.table)
    assert [row[0] for row in table] == ["0", "8", "★ 20", "unlimited", "off"]
    assert [(row[1], row[5]) for row in table] == [(f"{right:.1%}", f"{tokens:.0f}") for right, tokens in means.values]
    assert f"1,000 requests cost {2 * means['total_tokens'].iloc[2]:.2f}" in soup.article.text
    assert b"<svg" in base64.b64decode(soup.img["src"].split(",")[1])
    assert tl.__version__ in soup.select_one("#settings").text


def test_the_tolerance_decides_the_finding(plain, tmp_path):
    assert "Recommended: no thinking" in plain.report(tmp_path / "r.tex", tolerance=0.9).read_text()


@pytest.mark.usefixtures("no_charts")
def test_sample_traces_are_the_stored_outputs_with_true_tags(plain, tmp_path):
    examples = read(plain.report(tmp_path / "report.html")).select(".example")
    assert len({example.bdi.text for example in examples}) == len(examples) == 18
    for example in examples:
        problem, sample = example.bdi.text, int(example.select_one(".quiet").text.split()[1])
        assert ("is-turned" in example["class"]) == (int(problem[1:]) % 6 == 5)
        assert ("is-leaked" in example["class"]) == (int(problem[1:]) % 5 == 4)
        for tab, budget in enumerate([0, 8, 20, None]):
            [output] = example.select(f'.output [data-tabs~="{tab}"]')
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


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_run_with_no_samples_has_a_report(empty, tmp_path, suffix):
    content = empty.report(tmp_path / f"report{suffix}").read_bytes()
    assert {".pdf": b"%%EOF", ".csv": b"accuracy", ".parquet": b"Partial run"}.get(suffix, b"No samples yet") in content


@pytest.mark.parametrize(
    ("shape", "kinds"),
    [
        ({"problems": 1, "samples": 1, "thinking": [None], "rules": ["operator"]}, "tokens outcomes lengths"),
        ({"thinking": [None], "rules": ["off"]}, "tokens outcomes lengths"),
        ({"samples": 3, "response": [2, None]}, "tokens difference heatmap outcomes lengths budget problems votes"),
    ],
)
def test_charts_suit_the_shape_of_the_run(tmp_path, monkeypatch, shape, kinds):
    monkeypatch.undo()
    run = store(tmp_path / "run", **shape)
    assert [chart.kind for chart in Report(run, 0.02, None, None).charts()] == kinds.split()
    assert run.report(tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")


def test_long_traces_and_a_large_grid_stay_within_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_EXAMPLE_BYTES", 300_000)
    grid = {"thinking": [*range(100, 3000, 100), None], "response": [2, None], "rules": ["operator", "vllm", "qwen"]}
    run = store(tmp_path / "run", problems=6, samples=1, length=3000, **grid)
    soup = read(run.report(tmp_path / "report.html"))
    assert len(rows(soup.table)) == 180
    examples = soup.select(".example")
    assert 1 <= len(examples) < 6
    assert len(examples[0].select("input[type=radio]")) <= 102
    thinking = run.completion(examples[0].bdi.text).thinking
    tabs = [tab["value"] for tab in examples[0].select("input[type=radio]") if "unlimited" in tab.parent.text]
    shown = examples[0].select(f'.output :not(details)[data-tabs~="{tabs[0]}"] > .thinking')
    assert "".join(span.text for span in shown).strip() == thinking
    assert examples[0].text.count(thinking[:200]) == 1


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


@pytest.mark.parametrize("suffix", [".html", ".md", ".csv"])
def test_a_full_disk_loses_no_earlier_file(plain, tmp_path, monkeypatch, suffix):
    path = plain.report(tmp_path / f"report{suffix}")
    before = files_in(tmp_path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(InputError, match="No space left"):
            plain.report(path, tolerance=0.9)
    assert files_in(tmp_path) == before
    plain.report(path)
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


def test_an_option_that_a_format_cannot_hold_is_a_warning(plain, tmp_path):
    with pytest.warns(ThinklabWarning, match="no place for title or tolerance"):
        plain.report(tmp_path / "report.csv", table="samples", title="Sums", tolerance=0.1)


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
