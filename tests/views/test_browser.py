"""The HTML report in a real browser."""

import re

import pytest

import thinklab as tl
from tests.views.screens import PHONE, opened, unseen
from tests.views.stored import CHINESE, NOTE, store

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
LAPTOP = {"width": 1280, "height": 720}


@pytest.fixture(scope="module")
def report(browser, hostile, tmp_path_factory):
    return hostile.report(tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture
def page(offline_page, report):
    return opened(offline_page, report)


def test_it_loads_offline_with_its_style_and_charts_and_no_complaint(page, report):
    heard = []
    page.on("request", lambda request: request.url.startswith("data:") or heard.append(request.url))
    page.on("console", lambda message: heard.append(message.text))
    page.reload()
    assert heard == [report.as_uri()]
    expect(page.locator("#finding .finding")).to_have_css("border-top-width", "4px")
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    headings = page.locator("figcaption").all_text_contents()
    assert len(widths) == len(headings) >= 6
    assert headings[:3] == [
        "Accuracy against tokens used",
        "What each budget loses",
        "Thinking against response budget",
    ]
    assert min(widths) > 350
    expect(page.locator(".caveat")).to_contain_text([NOTE, "Partial run", "ran into max_tokens"])


def test_markup_in_a_run_stays_text(page):
    assert page.evaluate("window.pwned") is None
    expect(page.locator("script, #pwned, [onerror], body style")).to_have_count(0)
    for place in ("h1", ".caveat", ".rule", ".question", ".output:visible", "#settings"):
        expect(page.locator(place).first).to_contain_text("<script>window.pwned=1</script>")
        expect(page.locator(place).first).to_contain_text(CHINESE)


def test_the_policy_would_stop_a_script_that_got_in(page, report, tmp_path):
    tampered = tmp_path / "tampered.html"
    tampered.write_bytes(report.read_bytes().replace(b"<main>", b"<main><script>window.pwned=1</script>"))
    page.goto(tampered.as_uri())
    assert page.evaluate("[document.scripts.length, window.pwned]") == [1, None]


def test_traces_can_be_filtered_opened_and_stepped_through(page):
    expect(page.locator(".example:visible")).to_have_count(9)
    page.locator(".filters label", has_text="leaked").click()
    example = page.locator(".example:visible")
    expect(example).to_have_count(1)
    example.locator("summary").first.click()
    expect(example.locator(".question")).to_contain_text("What is 4 less 8?")
    example.locator("label", has_text="✓ 0").first.click()
    panel = example.locator(".output > div:visible")
    expect(panel.locator(".cut")).to_have_text("cut at thinking budget 0")
    page.keyboard.press("ArrowRight")
    expect(panel.locator(".cut")).to_have_text("cut at thinking budget 8")
    expect(panel.locator(".injected, .leak, .reply")).to_contain_text(["</think>", "and so</think>", "-4"])


def test_nothing_spills_on_a_phone_or_on_paper(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.set_viewport_size({"width": 673, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 673
    expect(page.locator("nav")).to_be_hidden()
    expect(page.locator(".cells")).to_have_css("overflow", "visible")


@pytest.fixture(scope="module")
def two_rules(tmp_path_factory):
    """In a folder that has a sweep's own kind of name."""
    folder = tmp_path_factory.mktemp("first") / "made-up-sums-0a1b2c3d"
    run = store(folder, problems=4, samples=1, rules=["operator", tl.Rule("operator", inject="\n</think>\n\n"), "off"])
    return run.report(folder.parent / "report.html", price=2)


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["desktop", "phone"])
def test_the_first_screen_has_the_answer_and_the_chart(offline_page, two_rules, screen):
    page = opened(offline_page, two_rules, screen)
    assert unseen(page.locator("#finding :is(h2, .finding p)")) == []
    expect(page.locator("img").first).to_be_in_viewport(ratio=1 if screen is LAPTOP else 0.1)
    assert not re.search(
        r"inject=|0a1b2c3d", " ".join(page.locator("#finding, #comparisons, #cells").all_inner_texts())
    )
    tops = [page.locator(part).first.bounding_box()["y"] for part in ("img", ".request", "#comparisons")]
    assert tops == sorted(tops)
    # An SVG's width is in points, of which its legend's type has 8.5.
    scales = page.locator("img").evaluate_all("all => all.map(image => image.width / (image.naturalWidth * 0.75))")
    assert 8.5 * min(scales) >= 10
