"""Find the final answer of a reply to a maths problem: a box, a statement or, in a finished reply, its conclusion."""

import re
from dataclasses import dataclass
from itertools import pairwise

from thinklab.grading.math.quantities import read_plain_number, split_unit
from thinklab.grading.notation import BOX, boxes, tidy, unwrap
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS, Statement, statements

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,| )\d{3})+(?!\d)(?:\.\d+)?|\d+(?:[.,]\d+)*|\.\d+)"
_NUMBER = (
    rf"(?<![A-Za-z\d.^_{{])(?:(?<![)}}])-)?(?:\\?[$€£¥] ?-?)?"
    rf"(?:(?:\d+ ?)?\\[dt]?frac\{{\d+\}}\{{\d+\}}|\d+ \d+/\d+|{_DIGITS}(?:e[-+]?\d+|/\d+|:\d\d)?)"
    r"(?: ?(?:\\times|[×x]) ?10(?=\^))?(?:\^(?:\{-?\d+\}|-?\d+))?"
    r"(?: ?\\?%| ?(?:π|\\pi|√\d+)|[xyz]\b| (?:thousand|[mb]illion)\b| ?[万亿])?"
)
_MATHS = r"\$\$[^$]{1,600}\$\$|\\\[.{1,600}?\\\]|\\\(.{1,600}?\\\)|(?<!\\)\$(?:\\.|[^$\\\n]){1,600}\$(?!\d)"
_SPAN = re.compile(_MATHS, re.DOTALL)
_AMOUNT = re.compile(_NUMBER)
_BOLD = re.compile(r"\*\*([^*\n]{1,300})\*\*|(?:\\[(]|\$)?\\(?:textbf|mathbf)\{([^{}]{1,300})\}")
_DENIED = re.compile(
    r"(?:\bnot|n't(?: be)?|(?:is|be) (?:less|more|greater) than|is between(?: \S+ and)?|不是) ?[*]{0,2}$"
)
_HASHES = re.compile(r"####(?<!#####)[ \t]*([^\n#]{1,200})(\n)?")
_HEADING = re.compile(r"\W*(?:\d+[.):]\s+\S|(?:step|part|case|method|option|步骤) ?\d)", re.IGNORECASE)
_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(
    r"(?<![a-z])(?!(?:sqrt|sin|cos|tan|cot|sec|csc|log|exp|and)(?![a-z]))"
    r"(?:[a-z]{3,}|(?:is|of|to|in|at|on|by|so|we|it)(?![a-z]))|[^\W\d_a-zα-ω]",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.!](?=[*\"']{0,2}(?:\s|$))(?! [-+=*/\\])|[?。\n]")
_CLAUSE_END = re.compile(
    r",? (?:because|since|as|which|so|when|where|given|after|but|i\.e)\b(?=.)|; | [-—] (?=[a-z]{3})"
    r"| \((?=[a-z]{2}|[^)]*[a-z]{3})"
    r"|,(?= ?(?!(?:or|and) +\W{0,3}\d)[^\W\d]{2,}[^\W\d]*\W)|,(?=[\u4e00-\u9fff])"
)
_ENCLOSED = re.compile(r'\x00+|(?:\*\*)?[^*]+\*\*(?!\d)|"[^"]+"')
_UNFINISHED = re.compile(r" ?(?:[-+*/=^]|(?:,|,? ?or|,? ?and)(?:$|\W{0,3}[\d\x00$\\]| $)|or\b)")
_FILLER = re.compile(
    r"(?:(?:therefore|thus|then|indeed|simply|just|clearly|actually|still|exactly|equal to|probably|likely"
    r"|(?P<rough>approximately|about|roughly|around|约|≈)),? ?)*",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(
    r"[\s,*$(]*(?:\\[)\]] ?)?(?:\\text\{)? ?(?:or|或者?)(?: maybe| possibly| perhaps)?[\s}*$\\(\[]*"
)
_ENUMERATION = re.compile(r"(?:[\s$*]|\\[()\[\]]|\\q?quad|\\text\{|\})*(?:,|and|, and)(?:[\s$*}]|\\[()\[\]]|\\q?quad)*")
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?:for|over|in|after|with|per|at|on|each|every|during|within|from|out of|among|not|than|step)"
    r"(?: (?:the|all|those|these|a|an|his|her|their))?(?: \w+ of)? [*]{0,2}|\([^()]*)$",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"=|\b(?:so|therefore|thus|hence|total|finally|altogether|leaves|left|actually)\b|所以|因此", re.I
)


@dataclass(frozen=True)
class _Found:
    start: int
    text: str
    firm: bool = False  # a bare value that is stated as the answer, which is enough to overrule an earlier box


def find_math_answer(reply: str, truncated: bool, *, words: bool = False, several: bool = False) -> str | None:
    """Return the answer as written. The gold may be `words`, or a list of `several` values, each in its own box."""
    if "__" in reply:
        reply = re.sub(r"(?<!\w)__([^_\n]{1,300})__(?!\w)", r"**\1**", reply)
    boxed = _last_box(reply, several)
    stated = [found for found in (_last_statement(reply, truncated, words), _last_hashes(reply, truncated)) if found]
    if boxed:
        stated = [boxed, *(found for found in stated if found.firm)]
    if stated:
        return max(stated, key=lambda found: found.start).text
    if truncated or BOX.search(reply.replace(r"\boxed{}", "")):
        return None
    return _conclusion(reply[-MAX_ANSWER_CHARACTERS:], words)


def _last_box(reply: str, several: bool) -> _Found | None:
    found = list(boxes(reply))
    if not found:
        return None
    start, end, content = found.pop()
    contents = [content]
    while found and len(contents) < 20:
        gap = reply[found[-1][1] : start]
        if len(gap) > 40 or not (_ALTERNATIVE.fullmatch(gap) or (several and _ENUMERATION.fullmatch(gap))):
            break
        start, _, content = found.pop()
        contents.insert(0, content)
    return _Found(end, (", " if several else " or ").join(dict.fromkeys(contents)))


def _last_hashes(reply: str, truncated: bool) -> _Found | None:
    """GSM8K's `#### 18`, which Markdown's `#### 2. Add them up` must not pass for."""
    for found in reversed(list(_HASHES.finditer(reply))[-20:]):
        text = found[1].strip()
        whole = not truncated or found[2] or ". " in found[1]
        if whole and not _HEADING.match(text) and _is_value(text := text.split(". ")[0]) and re.search(r"\d", text):
            return _Found(found.start(), text, firm=not _WORD.search(text))
    return None


def _last_statement(reply: str, truncated: bool, words: bool) -> _Found | None:
    return next(filter(None, (_stated(each, words) for each in statements(reply, truncated))), None)


def _stated(statement: Statement, words: bool) -> _Found | None:
    filler = _FILLER.match(statement.text)
    assert filler is not None
    text = statement.text[filler.end() :]
    masked = _mask_maths(text)
    stop = _SENTENCE_END.search(masked)
    sentence = text[: stop.start()] if stop else text
    if BOX.search(sentence) or (stop and stop[0] == "?") or re.match(r"\W*(?:not|n't|neither|不)", sentence):
        return None
    pause = _CLAUSE_END.search(masked, 0, len(sentence))
    clause = (sentence[: pause.start()] if pause else sentence).strip()
    if statement.cut and not (stop or pause):
        enclosed = _ENCLOSED.match(masked)
        if not enclosed or _UNFINISHED.match(masked, enclosed.end()):
            return None
        sentence = clause = text[: enclosed.end()]
    if statement.cut and re.search(r"\\[(\[]|\$\$|\$\\", masked[: len(clause)]):  # cut inside the maths
        return None
    if quoted := re.match(r'"([^"]+)"', clause):
        clause = quoted[1]
    elif not statement.cut and clause.endswith("}") and "{" not in clause:  # the end of a JSON object
        clause = clause[:-1]
    clause = unwrap(clause) if clause.count("**") != 1 else unwrap(clause.replace("**", ""))
    if _is_value(clause) and (words or re.search(r"[\d\\π∞]", clause) or len(clause) < 4):
        return _Found(statement.start, _without_delimiters(clause), firm=not filler["rough"] and not words)
    if words and clause:
        bold = _BOLD.search(clause)
        return _Found(statement.start, bold[1] or bold[2] if bold else clause)
    if re.fullmatch(r"(?i)zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve", clause):
        return _Found(statement.start, clause)
    values = _values(sentence)
    if values and not re.search(r"\w", sentence[: values[0][0]].removeprefix("either")):
        return _Found(statement.start, values[0][2])
    if (
        values
        and (statement.labelled or (sentence.startswith("that ") and not statement.cut))
        and (stop or not statement.cut)
    ):
        if _HEADING.match(sentence) or (stop and _GOES_ON.search(text, stop.end())):
            return None  # "Answer:" opened the working rather than its result
        return _Found(statement.start, _main_value(sentence, values))
    return None


def _is_value(text: str) -> bool:
    """Whether a text is maths, perhaps with a unit of a word or two, rather than a sentence."""
    if read_plain_number(text):
        return True
    value, unit = split_unit(tidy(_without_delimiters(text)))
    return bool(value) and len(unit.split()) <= 2 and not _WORD.search(_COMMAND.sub("", value))


def _without_delimiters(text: str) -> str:
    return _SPAN.sub(lambda span: unwrap(span[0]), text.replace("**", "") if text.count("**") > 1 else text)


def _maths_spans(text: str) -> list[re.Match[str]]:
    """Return the delimited maths. The words between two prices are none."""
    spans, at = [], 0
    while span := _SPAN.search(text, at):
        if span[0][0] == "$" and span[0][1].isdigit() and _WORD.search(_COMMAND.sub("", span[0])):
            at = span.start() + 1
        else:
            spans.append(span)
            at = span.end()
    return spans


def _mask_maths(text: str) -> str:
    """Blank the maths, whose stops and line breaks end no sentence."""
    for span in _maths_spans(text):
        text = text[: span.start()] + "\0" * len(span[0]) + text[span.end() :]
    return text


def _values(text: str) -> list[tuple[int, int, str]]:
    """Return the start, end and text of each number or formula. "5 or 7" is one value, and never the right one."""
    spans = [(span.start(), span.end(), unwrap(span[0])) for span in _maths_spans(text)]
    spans = [span for span in spans if re.search(r"[\d\\]", span[2])]
    numbers = [(found.start(), found.end(), found[0]) for found in _AMOUNT.finditer(_mask_maths(text))]
    values: list[tuple[int, int, str]] = []
    for start, end, value in sorted(spans + numbers):
        if values and start - values[-1][1] < 40 and _ALTERNATIVE.fullmatch(text, values[-1][1], start):
            start, _, first = values.pop()
            value = f"{first} or {value}"
        values.append((start, end, value))
    return [value for value in values if not _DENIED.search(text, max(value[0] - 40, 0), value[0])]


def _main_value(sentence: str, values: list[tuple[int, int, str]]) -> str:
    """Pick a sentence's result: what is bold, and not the 12 of "for 12 weeks"; of several, the last."""
    bold = [found.span() for found in _BOLD.finditer(sentence)]

    def weight(value: tuple[int, int, str]) -> tuple[bool, bool, int]:
        before = sentence[max(value[0] - 60, 0) : value[0]]
        return any(start <= value[0] < end for start, end in bold), not _CIRCUMSTANCE.search(before), value[0]

    return max(values, key=weight)[2]


def _sentences(text: str) -> list[str]:
    ends = [0, *(stop.end() for stop in _SENTENCE_END.finditer(_mask_maths(text))), len(text)]
    return [text[start:end] for start, end in pairwise(ends) if text[start:end].strip()]


def _conclusion(text: str, words: bool) -> str | None:
    """Read a finished reply that never says "answer"."""
    bare = unwrap(text)
    if words:
        bold = [found[1] or found[2] for found in _BOLD.finditer(text) if not found[0].rstrip("*").endswith(":")]
        if verdict := re.match(r"(?i)(yes|no|true|false)[,.!]", bare):
            return verdict[1]
        return bold[-1] if bold else bare if 0 < len(bare.split()) <= 3 else None
    if "\n" not in bare and ". " not in bare and re.search(r"[\d\\π]", bare) and _is_value(bare):
        return _without_delimiters(bare)
    text = re.sub(r"(?im)^[ #*]{0,8}(?:\d+[.)](?= +\S)|step \d+)", "", text)  # the numbers of steps
    latest = None
    later: list[str] = []
    for sentence in reversed(_sentences(text)):
        if not (values := _values(sentence)):
            continue
        value = _main_value(sentence, values)
        # Remarks may follow a bold amount; more working may not.
        if any(_values(found[0]) and ":**" not in found[0] for found in _BOLD.finditer(sentence + "**")):
            return value
        latest = latest or value
        later.append(sentence)
        if len(later) > 2 or _GOES_ON.search(sentence):
            break
    return latest
