"""Multiple-choice problems: find the option that a response chooses."""

import re
from collections.abc import Iterator

from thinklab.errors import InputError
from thinklab.grading.base import Grade, Kind, Response
from thinklab.grading.notation import boxes, fold_characters, tidy, without_text_commands
from thinklab.grading.statements import CHOICE_MARKER, MAX_ANSWER_CHARACTERS, statements

_OPENING = r"""(?:[\s*_`$("'\[{<【]|\\[(\[]|\\(?:boxed|text\w*|math\w+)\{)"""
_CLOSING = r"""(?:[*_`$)"\]}>】]|\\[)\]]|'(?![a-z]))"""
_FILLER = (
    r"(?i:(?:therefore|thus|then|clearly|indeed|actually|most likely|likely|probably|definitely|still|either|both"
    r"|the|options?|choices?|letter|I (?:think|believe|choose|pick|would say)|it's|it is|选项)[,:]? ?)"
)
_LETTER = re.compile(
    rf"(?:{_OPENING}{{0,8}}{_FILLER}){{0,4}}(?P<open>{_OPENING}{{0,12}})"
    rf"(?P<letters>[A-J]{{2,10}}|(?!N/A)[A-Za-j])(?![A-Za-z\d]|[_^'-][\w{{]|\.[a-z]\.)"
    rf"(?P<close>(?: ?{_CLOSING}){{0,8}})"
)
_JOINER = re.compile(
    r" ?(?:,? ?\(?(?P<either>or|and/or|/|或者?)(?: maybe| possibly| perhaps)?|,? ?and|[,&、和])(?![a-z])"
)
_MATHS = re.compile(r" ?(?:[=<>^+]|\\(?![()\]$]|text|quad|[ ,;])|[-*] ?[A-Z]\b)|[(\[]\w[),\]]")
# After these, A and I are options; before other words they are the article and the pronoun.
_AFTER_AN_OPTION = re.compile(r" +(?:because|since|as|is|and|or|which|given|based|due|for|with|here|but|so|not)\b")
_REASON = re.compile(r" +(?:because|since|as|depending)\b")
_VERDICT = re.compile(
    r"(?:(?i:option|choice) |(?<![A-Za-z\d]))[*(]{0,3}([A-Z])[*)]{0,3} is (?:therefore |thus )?"
    r"(?:the )?(?:only )?(?:correct|right|best|answer)"
    r"(?= (?:answer|option|choice|one|because|since|as|here)\b|[.,;!*\n]|$)"
)
_LINE = re.compile(r"(?m)^[ *#-]{0,6}(?:\(([A-Za-z])\)|([A-Z])[.):](?!\w)|([A-Z])[* ]*$)")
_MENTION = re.compile(
    r"(?<!\w)\(([A-Z])\)|\b(?i:option|choice) \**([A-Z])\b|\*\*\(?([A-Z])(?:[.):][^*\n]{0,200})?\*\*"
    r"|\b(?:is|it's|It's|be|or) ([A-J])(?=[.!]?\s*$| or )"
)
_REJECTION = re.compile(r"(?i)\b(?:not|wrong|incorrect|false|eliminat\w+|rul(?:e|es|ed) out|cannot|if)\b|n't\b|\?")


def read_letters(text: str, cut: bool = False) -> str | None:
    """Return the options that a text opens with, in order of the alphabet: several if it hedges."""
    letters, at, either = "", 0, False
    while found := _LETTER.match(text, at):
        chosen, rest = found["letters"], text[found.end() :]
        closed = bool(found["close"])
        word_follows = not closed and re.match(r" +[a-z]", rest)
        if not closed and _MATHS.match(rest):
            break
        if letters and not either and re.match(r" +[a-z]", rest) and not _REASON.match(rest):
            break  # "B, and C is wrong"
        if word_follows and chosen in "AIai" and not _AFTER_AN_OPTION.match(rest):
            break
        if chosen.islower() and not closed and re.match(r" +\w", rest) and not _AFTER_AN_OPTION.match(rest):
            break
        if cut and not closed and not rest.strip(" "):
            return None  # it may be the start of a word
        letters += chosen.upper()
        if not (joiner := _JOINER.match(text, found.end())):
            break
        if cut and joiner[0].strip() != "," and not re.search(r"\w", text[joiner.end() :]):
            return None
        at, either = joiner.end(), bool(joiner["either"])
    return "".join(sorted(set(letters))) or None


def find_choice(reply: str, truncated: bool) -> str | None:
    """Return the letters of the last explicit choice or, in a finished reply, of the only option that it names."""
    if explicit := list(_explicit(reply, truncated)):
        return max(explicit)[1]
    if truncated:
        return None
    text = reply.strip()[-MAX_ANSWER_CHARACTERS:]
    last_line = text.rpartition("\n")[2]
    if len(last_line) < 40 and not re.search(r"[a-z]{2}", re.sub(r"\b(?:or|and|[oO]ption)\b|\\\w+", "", last_line)):
        alone = read_letters(last_line)
        if alone and not re.search(r"[.):] +\S", last_line):
            return alone
    sentences = [each for each in re.split(r"(?<=[a-z)*][.!?])\s+|\n", text) if not _REJECTION.search(each)]
    for named in (_named(_MENTION, sentences[-1:]), _named(_LINE, [text]), _named(_MENTION, sentences)):
        if len(named) == 1:
            return named.pop()
    return None


def _named(pattern: re.Pattern[str], texts: list[str]) -> set[str]:
    return {"".join(groups).upper() for text in texts for groups in pattern.findall(text)}


def _explicit(reply: str, truncated: bool) -> Iterator[tuple[int, str]]:
    """Yield the place and letters of the last choice of each form: statement, box, and "B is correct"."""
    declared = False
    for statement in statements(reply, truncated, CHOICE_MARKER):
        asked = re.match(r"[^.\n]{0,12}\?", statement.text)
        if not asked and (letters := read_letters(statement.text, statement.cut)):
            declared = True
            yield statement.start, letters
            break
    boxed = [
        (start, end, read_letters(without_text_commands(tidy(content[:200]))))
        for start, end, content in list(boxes(reply))[-50:]
    ]
    chosen = [(start, end, letters) for start, end, letters in boxed if letters]
    if chosen:
        start, _, letters = chosen[-1]
        if len(chosen) > 1 and re.fullmatch(r"\W{0,8}(?:or|and)\W{0,8}", reply[chosen[-2][1] : start]):
            letters = "".join(sorted(set(letters + chosen[-2][2])))
        yield start, letters
    for verdict in reversed(list(_VERDICT.finditer(reply))[-50:]):
        before = reply[max(verdict.start() - 30, 0) : verdict.start()]
        doubted = re.search(r"(?i)\b(?:if|whether|n?or|not|think|say|statement)\b[^.,\n]*$", before)
        # After a declared answer, "B is correct" is part of the explanation unless it comes as a correction.
        aside = (declared or chosen) and not re.search(r"(?i)\b(?:wait|actually|reflection|instead|sorry)\b", before)
        if not doubted and not aside and not (truncated and verdict.end() == len(reply)):
            yield verdict.start(), verdict[1]
            break


def choice_gold(answer: str) -> str | None:
    """Return the letter, or letters, that the gold of a choice problem consists of, if it does."""
    text = fold_characters(answer).strip()
    words = re.findall(r"\w+", re.sub(r"\\[a-z]+|\band\b", "", text))
    only_letters = all(re.fullmatch(r"[A-Za-z]|[A-J]+", word) for word in words)
    return read_letters(text) if only_letters else None


def _grade(response: Response, answer: str) -> Grade:
    if (gold := choice_gold(answer)) is None:
        message = f"The gold of a choice problem is a letter, not {answer[:80]!r}. Use kind='math' or kind='exact'."
        raise InputError(message, field="answer")
    letters = find_choice(*response)
    return Grade(letters == gold, letters)


def _read_gold(answer: str) -> str:
    if not (gold := choice_gold(answer)):
        raise ValueError(f"{answer[:60]!r} is no letter, and the row has no options. Give the letter, or another kind")
    return gold


_PROMPT = "{question}\nPlease reason step by step, and end with 'Answer: X', where X is the letter of your choice."
CHOICE = Kind(_PROMPT, _grade, _read_gold)
