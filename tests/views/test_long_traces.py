"""Long traces in the HTML report, in a real browser."""

import pandas as pd
import pytest

from tests.views.screens import DESKTOP, PHONE, clipping, opened, out_of_view, text_of, written
from tests.views.stored import store
from thinklab.views.report import contents

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
_TO_THE_TOP = """tab => {
    tab.scrollIntoView({inline: "center"});
    scrollBy(0, tab.closest(".tabs").getBoundingClientRect().top - 4);
    const box = tab.getBoundingClientRect();
    return [scrollY, box.left + 8, box.top + 8];
}"""


@pytest.fixture(scope="module", params=["long_made_up", "long_real"])
def long(request):
    return request.getfixturevalue(request.param)


def without_charts(run, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "figures", lambda _: [])
        return run.report(folder / "report.html")


@pytest.fixture(scope="module")
def report(long, tmp_path_factory):
    return without_charts(long, tmp_path_factory.mktemp("page"))


@pytest.fixture
def page(offline_page, report):
    return opened(offline_page, report)


def completions(run, example):
    """What each tab should show, with the tab, which is found by its words."""
    problem = example.locator("summary bdi").first.text_content()
    rows = run.samples[run.samples.problem_id == problem]
    for row in rows.itertuples():
        thinking, response = (
            None if pd.isna(size) else int(size) for size in (row.thinking_budget, row.response_budget)
        )
        line = example.locator(".chips", has_text=f"response {response or 'unlimited'}")
        line = line.filter(has_text=f"{run.rules[row.rule].title}, ") if rows.rule.nunique() > 1 else line
        label = "off" if row.rule == "off" else f"{thinking:,}" if thinking else "unlimited"
        yield line.locator("label", has_text=f" {label}"), run.completion(problem, 0, thinking, response, row.rule)


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_each_budget_opens_at_its_cut_and_the_page_stays_still(page, long, screen):
    page.set_viewport_size(screen)
    example, cuts = page.locator(".example").first, 0
    for tab, completion in completions(long, example):
        top, x, y = tab.evaluate(_TO_THE_TOP)
        page.mouse.click(x, y)
        assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [top, screen["width"]]
        assert out_of_view(example) == clipping(example) == []
        assert written(example).endswith(text_of(completion)[-20:])
        if completion.finish_reason == "response_budget":
            cuts += 1
            reply, cut = (example.locator(f"{kind}:visible").last.bounding_box() for kind in (".reply", ".cut"))
            assert 0 <= cut["y"] - reply["y"] - reply["height"] < 12
    assert cuts


def test_many_rows_of_budgets_leave_a_phone_room_for_the_cut(offline_page, tmp_path):
    grid = {"rules": ("operator", "vllm", "off"), "thinking": (0, 64, 128, 256, None), "response": (32, 64, 128, None)}
    run = store(tmp_path / "run", problems=1, samples=1, length=300, reply_words=200, **grid)
    example = opened(offline_page, without_charts(run, tmp_path), PHONE).locator(".example")
    example.locator(".tabs").evaluate("tabs => tabs.scrollIntoView()")
    expect(example.locator("label:has(:checked)")).to_be_in_viewport(ratio=0.9)
    for tab in (example.locator(".tabs label").nth(1), example.locator(".tabs label").last):
        offline_page.mouse.click(*tab.evaluate(_TO_THE_TOP)[1:])
        expect(tab.locator("input")).to_be_checked()
        assert out_of_view(example) == clipping(example) == []


@pytest.mark.parametrize("word", ["我们再想一想", "\nNo."], ids=["chinese", "short lines"])
def test_text_that_takes_many_lines_leaves_a_phone_room_for_the_cut(offline_page, tmp_path, word):
    grid = {"rules": ["operator"], "thinking": (200, None), "response": (150,), "vocabulary": [word.encode()]}
    run = store(tmp_path / "run", problems=1, samples=1, length=300, reply_words=200, **grid)
    example = opened(offline_page, without_charts(run, tmp_path), PHONE).locator(".example")
    offline_page.mouse.click(*example.locator(".tabs label").first.evaluate(_TO_THE_TOP)[1:])
    expect(example.locator(".output .cut:visible")).to_have_count(2)
    assert out_of_view(example) == []


def test_the_folds_open_to_each_cells_whole_output(page, long):
    example = page.locator(".example").first
    example.locator(".output details").evaluate_all("folds => folds.forEach(fold => fold.firstChild.click())")
    for tab, completion in completions(long, example):
        tab.dispatch_event("click")
        assert written(example) == text_of(completion)


def test_maths_is_typeset_and_one_click_shows_its_source(page):
    example = page.locator(".example:has(.output msup)").first
    example.evaluate("example => example.open = true")
    example.locator(".chips", has_text="response unlimited").first.locator("label").last.click()
    example.locator(".output summary:visible").first.click()
    example.locator(".output summary:visible").last.click()
    power = example.locator(".output msup:visible").first
    base, exponent = (part.bounding_box() for part in power.locator("> *").all())
    assert exponent["y"] + exponent["height"] < base["y"] + base["height"]
    assert "\\(" not in example.locator(".output:visible").inner_text()
    example.get_by_text("LaTeX source").click()
    expect(example.locator("math:visible")).to_have_count(0)
    assert "\\(" in example.locator(".output:visible").inner_text()
