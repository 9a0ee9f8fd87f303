"""Tell a thinking marker that a text only quotes, as in "the `</think>` tag", from one that the model used."""

import re

_QUOTES = {"`": "`", '"': '"', "'": "'", "“": "”", "‘": "’", "「": "」", "«": "»"}


def used_at(text: str, marker: str) -> list[int]:
    """Return each place where the marker stands without quotes or backticks around it."""
    return [found.start() for found in re.finditer(re.escape(marker), text) if not _is_quoted(text, *found.span())]


def after_thinking(text: str, opener: str | None, closer: str) -> str:
    """Return what follows the last closing marker, or nothing if the thinking is still open there."""
    if closes := used_at(text, closer):
        text = text[closes[-1] + len(closer) :]
    return "" if opener and used_at(text, opener) else text


def _is_quoted(text: str, start: int, end: int) -> bool:
    """The quotes may hold a pair of markers, as in `<think>...</think>`."""
    before = re.sub(r"<[^<>\s]{1,20}>[ .…]{0,5}$", "", text[max(start - 30, 0) : start])
    after = re.sub(r"^[ .…]{0,5}</[^<>\s]{1,20}>|^[.,]", "", text[end : end + 30])
    # The two sides of a real marker may be code blocks, or end and begin with a quotation.
    opens = re.search(r"(?:^|[^\w`.!?]|[^\x00-\x7f])([`\"'“‘「«])$", before)
    return bool(opens) and after.startswith(_QUOTES[before[-1]])
