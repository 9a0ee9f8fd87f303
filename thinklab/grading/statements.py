"""Find the places where a reply says what its answer is. All three graders start here."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

MAX_ANSWER_CHARACTERS = 2_000
_MAX_STATEMENTS = 50
_LABEL = r"""(?:[*_"'}]{0,3} ?[:=]| - (?=\(?[A-J]\b)|[*_}]{0,3} {0,3}\n)"""
_VERB = (
    r"(?: (?:to|for) [^.\n:]{1,60}?)?[*_]{0,2},? (?:(?:therefore|thus|then|here),? )?"
    r"(?P<verb>is|are|(?:would|should|must|will) be|ist|lautet|es|est|ni)\b"
)
_OTHER_LANGUAGES = (
    r"答案[*]{0,2} ?(?:[应應][该該当當]?|就)?(?:[是为為:】\]]|[选選][择擇]?)|答 ?:"
    r"|答えは|คำตอบ ?(?:คือ|:)|উত্তর ?(?:হল|:)|సమాధానం"
)
_NOUNS = "answers?|final (?:result|value)|antwort|respuesta|réponse|ответ|jibu"
_CHOICE_NOUNS = r"(?:correct|right|best|final|my) (?:option|choice|letter|statement|one)s?"
_CHOICE_VERBS = (
    r"\b(?:I|we)(?:'ll|'d| will| would)? (?:choose|pick|select|go with)\b"
    r"|[选選](?:[择擇](?![题題]))?(?![项項择擇])(?:的?是)?"  # 故选B, 我选择B; but 选项B only mentions an option
    r"|(?:(?:正[确確]|最佳|最合[适適]|符合[题題]意)的?(?:[选選][项項]|[说說]法|一[项項])?)(?:[应應][该該]?)?(?:[是为為有]|:)"
)


def _marker(nouns: str, others: str) -> re.Pattern[str]:
    # "Answer" at the end of a line is a heading only if the line holds nothing else, which `statements` checks.
    return re.compile(rf"(?<![a-z])(?:{nouns})(?:{_VERB}|{_LABEL})|<answer>|{others}", re.IGNORECASE)


MARKER = _marker(_NOUNS, _OTHER_LANGUAGES)
CHOICE_MARKER = _marker(f"{_NOUNS}|{_CHOICE_NOUNS}", f"{_OTHER_LANGUAGES}|{_CHOICE_VERBS}")
_SUPPOSED = re.compile(
    r"(?:\b(?:if|whether|suppose|assume|assuming|unless|(?:n't|not) think)(?: that)? (?:the |our |my )?(?:\w+ )?"
    r"|\b(?:wrong|incorrect|previous|earlier|tempting|naive) "
    r"|(?:如果|假[设設如]|若)[^\s,.。;]{0,3}|(?:[不别別勿误誤错錯]|不[能可要会會]|不[应應][该該]?)的?)$",
    re.IGNORECASE,
)
_HEADING = re.compile(r"(?:^|\n)[^\w\n]*(?:\\textbf\{)?(?:(?:the|final|correct|my) ){0,2}$", re.IGNORECASE)
_LEAD_IN = re.compile(r"(?:[*_}]{1,3}(?=[\s:])|\n *- (?!\d)|[\s:>])*")


@dataclass(frozen=True)
class Statement:
    """The `text` that follows a marker such as "the answer is". `labelled` is for "Answer:" and its like."""

    start: int
    text: str
    labelled: bool
    cut: bool  # the budget's cut lies at the end of `text`


def statements(reply: str, truncated: bool, marker: re.Pattern[str] = MARKER) -> Iterator[Statement]:
    """Yield a reply's statements, the last first, leaving out suppositions such as "if the answer is 5"."""
    for found in reversed(deque(marker.finditer(reply), maxlen=_MAX_STATEMENTS)):
        before = reply[max(found.start() - 40, 0) : found.start()]
        if _SUPPOSED.search(before) or (found[0].endswith("\n") and not _HEADING.search(before)):
            continue
        end = found.end() + MAX_ANSWER_CHARACTERS
        text = reply[found.end() : end]
        lead_in = _LEAD_IN.match(text)
        assert lead_in is not None
        text, closed, _ = text[lead_in.end() :].partition("</answer>")
        # Under a heading, a cut reply may have got no further than the start of a section.
        heading = truncated and "\n" in found[0] + lead_in[0]
        labelled = (not found["verb"] or ":" in lead_in[0]) and not heading
        yield Statement(found.start(), text, labelled, truncated and not closed and end >= len(reply))
