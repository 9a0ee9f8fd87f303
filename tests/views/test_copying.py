"""Text that is meant for copying comes back unchanged from each format, read by a program that is not ours."""

import json
import re
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.views.readers import (
    GITHUB,
    compiled,
    pdf_words,
    pdftotext,
)
from tests.views.stored import store
from thinklab.notes import exact_json
from thinklab.views.report import latex, markdown
from thinklab.views.report.document import Document, Section, SettingList, Verbatim

pytestmark = pytest.mark.usefixtures("no_charts")
SYSTEM = (
    'Answer  in 小明  two parts:\n\n    1. it\'s "$x_1$" ≤ 5% & `a|b` -- <b>\\n</b> ~^{}\n```\n'
    + "Be brief,  please. " * 120
    + "τ 小明 🙂 End"
)
PROMPT = "\t{question}\u00a0\u202e\x7f\r\n"
_PLAIN_PAGES = r"\usepackage[T1]{fontenc}\usepackage{lmodern}\pagestyle{empty}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return store(tmp_path_factory.mktemp("runs") / "copied", problems=4, system=SYSTEM, prompt=PROMPT)


def as_json(texts):
    return [json.loads(text) for text in texts if text.startswith(('"', "{"))]


def assert_all_exact(texts, run):
    assert SYSTEM in texts
    assert all(each in as_json(texts) for each in (SYSTEM, PROMPT, run.recommend().request))


def test_markdown(run, tmp_path):
    tokens = GITHUB.parse(run.report(tmp_path / "report.md").read_text("utf-8"))
    assert_all_exact([token.content.removesuffix("\n") for token in tokens if token.tag == "code"], run)


@pytest.mark.slow
def test_a_click_in_the_browser_selects_the_whole_text(run, tmp_path, browser):
    with browser.new_context(offline=True, viewport={"width": 390, "height": 800}) as context:
        page, texts = context.new_page(), []
        page.goto(run.report(tmp_path / "report.html").as_uri())
        for element in page.locator("#deploy code:visible, .request pre:visible, dd code:has-text('Answer')").all():
            element.click(position={"x": 3, "y": 5})
            texts.append(page.evaluate("getSelection().toString()"))
    assert_all_exact(texts, run)


def test_pdf_prints_every_character(run, tmp_path):
    text = pdftotext(run.report(tmp_path / "report.pdf"), "-layout")
    assert exact_json(PROMPT) in text
    assert json.loads(re.search(r"^ *\{$.*?^ *\}$", text, re.M | re.S)[0]) == run.recommend().request
    assert "".join(text.split()).count("Bebrief,please.") >= 2 * 119  # A page's end may fall inside one.


@pytest.mark.parametrize("engine", ["pdflatex", "xelatex"])
@pytest.mark.slow
def test_latex_prints_every_character_of_a_prompt_that_is_longer_than_a_page(tmp_path, engine):
    system = 'In two parts:\n\n 1. "$x$" 5% & a|b -- \\input{nowhere} ~^#\n' + "Be brief,  please. " * 500 + "End"
    run = store(tmp_path / "run", problems=4, system=system)
    run.report(tmp_path / "table.tex")
    printed = "".join(pdftotext(compiled(tmp_path, engine, preamble=_PLAIN_PAGES), "-raw", "-nopgbrk").split())
    assert json.dumps(system).replace(" ", "") in printed
    assert json.dumps(run.recommend().request).replace(" ", "") in printed


@pytest.mark.slow
def test_latex_keeps_each_space_of_a_text_too_long_for_one_line_of_source(tmp_path):
    source = latex._verbatim("a b  c   d " + "{}" * 15_000)
    (tmp_path / "table.tex").write_text(f"% Needs \n{source}")
    words = pdf_words(compiled(tmp_path), "-l", "1")
    places = {word.text: (float(word["xmin"]), float(word["ymin"])) for word in words}
    (left, top), column, line = places["a"], 5.23, 11.96  # of 10-point typewriter type
    found = [(round((x - left) / column), round((y - top) / line)) for x, y in map(places.get, "bcd")]
    assert found == [(2, 0), (5, 0), (9, 0)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"\\`*_|$&<>~ a\n\t\r\x00\x7f\u2028\U000e0001中", "```", "&amp;"])).map("".join))
def test_any_setting_survives_markdown(text):
    assert json.loads(exact_json(text)) == text
    exact = Verbatim.of("", text)
    document = Document("Title", [Section("settings", "Settings", [SettingList("", {"system": [exact]})])], [], {})
    [source] = markdown.write(document, Path("report.md")).values()
    soup = BeautifulSoup(GITHUB.render(source.decode()), "html.parser")
    shown = soup.code.text.removesuffix("\n")
    assert (json.loads(shown) if "JSON" in exact.label else shown) == text
