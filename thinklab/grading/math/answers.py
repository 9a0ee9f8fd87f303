"""Find the final answer of a reply to a maths problem: a box, a statement or, in a finished reply, its conclusion."""

import re
from dataclasses import dataclass

from thinklab.grading.math.boxed import last_boxes
from thinklab.grading.math.comparison import Answer
from thinklab.grading.math.prose import (
    BOLD,
    SENTENCE_END,
    WORD,
    is_value,
    main_value,
    mask_maths,
    sentences_of,
    values_in,
    without_delimiters,
)
from thinklab.grading.math.spelling import EMPTY_SET, NUMBER_WORDS, in_symbols
from thinklab.grading.math.words import named_in
from thinklab.grading.notation import BOX, unwrap, with_boxes
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS, Statement, statements

_HASHES = re.compile(r"####(?<!#####)[ \t]*([^\n#]{1,200})(\n)?")
_HEADING = re.compile(r"\W*(?:\d+[.):]\s+\S|(?:step|part|case|method|option|步骤) ?\d)", re.IGNORECASE)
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
_GOES_ON = re.compile(
    r"=|\b(?:so|therefore|thus|hence|total|finally|altogether|leaves|left|actually)\b|所以|因此", re.I
)
# "Each correct answer is 4 points" and "right answer = 3" speak of the problem's quiz, and not of the reply.
_OF_A_QUIZ = re.compile(
    r"(?i)(?:\b(?:each|every|per|an?|one|of|\d+) (?:(?:in)?correct |right )?|(?<!the )(?<!my )(correct|right) )$"
)
_EMPTY_IN_WORDS = re.compile(r"(?i)(?:the |an )empty set|(?<=is )empty\b|\bno (?:real )?solutions?|空集|[无無]解")


@dataclass(frozen=True)
class _Found:
    start: int
    text: str
    firm: bool = False  # a bare value that is stated as the answer, which is enough to overrule an earlier box


def find_math_answer(reply: str, truncated: bool, gold: Answer) -> str | None:
    """Return the answer as written. The gold says only what to look for: a value, several values or words."""
    words = gold.is_words or (gold.quantity is None and not re.search(r"[\d\\]", gold.plain))
    reply = in_symbols(with_boxes(reply))
    if "__" in reply:
        reply = re.sub(r"(?<!\w)__([^_\n]{1,300})__(?!\w)", r"**\1**", reply)
    if gold.latex == EMPTY_SET:  # elsewhere these words are a remark, as in "8 subsets, with the empty set"
        reply = _EMPTY_IN_WORDS.sub("∅", reply)
    stated = [found for found in (_last_statement(reply, truncated, words), _last_hashes(reply, truncated)) if found]
    if boxed := last_boxes(reply, gold):
        stated = [_Found(*boxed), *(found for found in stated if found.firm)]
    if stated:
        return max(stated, key=lambda found: found.start).text
    if truncated or BOX.search(reply.replace(r"\boxed{}", "")):
        return None
    ending = reply[-MAX_ANSWER_CHARACTERS:]
    return _concluding_words(ending, gold.plain) if words else _conclusion(ending)


def _last_hashes(reply: str, truncated: bool) -> _Found | None:
    """GSM8K's `#### 18`, which Markdown's `#### 2. Add them up` must not pass for."""
    for found in reversed(list(_HASHES.finditer(reply))[-20:]):
        text = found[1].strip()
        whole = not truncated or found[2] or ". " in found[1]
        if whole and not _HEADING.match(text) and is_value(text := text.split(". ")[0]) and re.search(r"\d", text):
            return _Found(found.start(), text, firm=not WORD.search(text))
    return None


def _last_statement(reply: str, truncated: bool, words: bool) -> _Found | None:
    for statement in statements(reply, truncated):
        quiz = _OF_A_QUIZ.search(reply, max(statement.start - 20, 0), statement.start)
        if quiz and (not quiz[1] or re.match(r"\S+ (?:points?|marks?)\b.*=", statement.text, re.DOTALL)):
            continue
        if found := _stated(statement, words):
            return found
    return None


def _stated(statement: Statement, words: bool) -> _Found | None:
    filler = _FILLER.match(statement.text)
    assert filler is not None
    text = statement.text[filler.end() :]
    masked = mask_maths(text)
    stop = SENTENCE_END.search(masked)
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
    if is_value(clause) and (words or re.search(r"[\d\\π∞∅]", clause) or len(clause) < 4):
        return _Found(statement.start, without_delimiters(clause), firm=not filler["rough"] and not words)
    if words and clause:
        bold = BOLD.search(clause)
        return _Found(statement.start, bold[1] or bold[2] if bold else clause)
    if clause.lower() in NUMBER_WORDS:
        return _Found(statement.start, clause)
    values = values_in(sentence)
    if values and not re.search(r"\w", sentence[: values[0].start].removeprefix("either")):
        return _Found(statement.start, values[0].text)
    if (
        values
        and (statement.labelled or (sentence.startswith("that ") and not statement.cut))
        and (stop or not statement.cut)
    ):
        if _HEADING.match(sentence) or (stop and _GOES_ON.search(text, stop.end())):
            return None  # "Answer:" opened the working rather than its result
        return _Found(statement.start, main_value(sentence, values))
    return None


def _concluding_words(text: str, gold: str) -> str | None:
    """Read a finished reply that never says "answer", where the gold is a name or a word."""
    bare = unwrap(text)
    if verdict := re.match(r"(?i)(yes|no|true|false)[,.!]", bare):
        return verdict[1]
    if bold := [found[1] or found[2] for found in BOLD.finditer(text) if not found[0].rstrip("*").endswith(":")]:
        return bold[-1]
    if len(bare.split()) <= 3:
        return bare or None
    sentences = sentences_of(text)
    statements_only = [each for each in sentences if not each.rstrip().endswith("!")]  # a greeting may come last
    return named_in((statements_only or sentences)[-1], gold)


def _conclusion(text: str) -> str | None:
    """Read a finished reply that never says "answer"."""
    bare = unwrap(text)
    if "\n" not in bare and ". " not in bare and re.search(r"[\d\\π]", bare) and is_value(bare):
        return without_delimiters(bare)
    text = re.sub(r"(?im)^[ #*]{0,8}(?:\d+[.)](?= +\S)|step \d+)", "", text)  # the numbers of steps
    latest = None
    later: list[str] = []
    for sentence in reversed(sentences_of(text)):
        if not (values := values_in(sentence)):
            continue
        value = main_value(sentence, values)
        # Remarks may follow a bold amount; more working may not.
        if any(values_in(found[0]) and ":**" not in found[0] for found in BOLD.finditer(sentence + "**")):
            return value
        latest = latest or value
        later.append(sentence)
        if len(later) > 2 or _GOES_ON.search(sentence):
            break
    return latest
