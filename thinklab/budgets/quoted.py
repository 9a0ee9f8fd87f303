"""Tell a thinking marker that a text only quotes, as in "the `</think>` tag", from one that the model used."""

import re

_QUOTES = {"`": "`", '"': '"', "'": "'", "“": "”", "‘": "’", "「": "」", "«": "»"}


def used_at(text: str, marker: str) -> list[int]:
    """Return each place where the marker stands without quotes or backticks around it."""
    return [start for start, _ in used_spans(text, re.compile(re.escape(marker)))]


def used_spans(text: str, marker: re.Pattern[str]) -> list[tuple[int, int]]:
    return [found.span() for found in marker.finditer(text) if not _is_quoted(text, *found.span())]


def _is_quoted(text: str, start: int, end: int) -> bool:
    """The quotes may hold a pair of markers, as in `<think>...</think>`."""
    before = re.sub(r"<[^<>\s]{1,20}>[ .…]{0,5}$", "", text[max(start - 30, 0) : start])
    after = re.sub(r"^[ .…]{0,5}</[^<>\s]{1,20}>|^[.,]", "", text[end : end + 30])
    # The two sides of a real marker may be code blocks, or end and begin with a quotation.
    opens = re.search(r"(?:^|[^\w`.!?]|[^\x00-\x7f])([`\"'“‘「«])$", before)
    return bool(opens) and after.startswith(_QUOTES[before[-1]])
