"""The manual's links lead somewhere, and its first examples run."""

import inspect
import re
from pathlib import Path

import pytest
from matplotlib import pyplot as plt

import thinklab as tl
from docs import reference
from thinklab.flags import described_arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "name",
    ["guide.md", "budgets.md", "budgets.zh.md", "dials.md", "early-exit.md", "decisions.md", "charts.md", "studies.md"],
)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert names["model"].engine.counts.generated_tokens > 0


def test_the_examples_of_own_tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "own-tasks.md").read_text(), re.DOTALL)), names)
    assert names["run"].complete
    assert names["coding"].complete


def test_the_reference_page_is_current_and_has_every_public_name():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run python docs/reference.py"
    assert set(tl.__all__) - set(reference.calls()) == {"ops"}


@pytest.mark.parametrize("name", reference.calls())
def test_a_public_call_explains_each_argument_and_has_an_example(name):
    call = reference.calls()[name]
    if inspect.isfunction(call) or "Example" in reference.parts(call):
        assert list(described_arguments(call)) == list(reference.signature(call).parameters)
        assert call.__name__ in reference.parts(call)["Example"]


@pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
def test_the_examples_of_the_reference_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(reference.SETUP, names)
    for name, call in reference.calls().items():
        if name != "server.serve":  # it runs until Ctrl-C
            exec(reference.parts(call).get("Example", ""), dict(names))
    plt.close("all")
    assert {"summary.csv", "both.csv", "accuracy.svg"} <= {path.name for path in tmp_path.iterdir()}
