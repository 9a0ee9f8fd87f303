"""What a reader sees in a browser."""

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}

# Those that are not wholly on the screen, or are covered or clipped there.
_UNSEEN = """elements => elements.filter(element => {
    const box = [...element.getClientRects()].at(-1), x = box.left + box.width / 2;
    return ![box.top + 2, box.bottom - 2].every(y => element.contains(document.elementFromPoint(x, y)));
}).map(element => element.textContent.slice(-60))"""
_CLIPPING = """root => [root, ...root.querySelectorAll(":not(math *, math, select, option)")].filter(element =>
    element.checkVisibility() && getComputedStyle(element).overflowY != "visible"
    && element.scrollHeight > element.clientHeight + 2).map(element => element.className)"""
# The model's text as it is laid out, each formula as its source.
_WRITTEN = """output => [...output.querySelectorAll(".thinking, .marker, .injected, .leak, .reply")]
    .filter(span => span.checkVisibility())
    .flatMap(span => [...span.childNodes].filter(node => !node.hidden).map(node => node.textContent)).join("")"""


def opened(page, path, screen=DESKTOP):
    page.set_viewport_size(screen)
    page.emulate_media(media="screen")
    page.goto("about:blank")  # or the page would keep its place and its choices
    page.goto(path.as_uri())
    return page


def unseen(elements):
    return elements.evaluate_all(_UNSEEN)


def out_of_view(within):
    """Of the verdict, every cut and the output's last stretch."""
    marks = within.locator(".verdict:visible, .output .cut:visible, .output .injected:visible")
    last = within.locator(".output :is(.thinking, .reply):visible").last
    return unseen(marks) + unseen(last)


def clipping(within):
    """The classes of the boxes that scroll up and down, or hide a part of their height."""
    return within.evaluate(_CLIPPING)


def written(within):
    return within.locator(".output:visible").evaluate(_WRITTEN)


def text_of(completion):
    return "".join(span.text.lstrip("\n") if span.kind == "reply" else span.text for span in completion.spans)
