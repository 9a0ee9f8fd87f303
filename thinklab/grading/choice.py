"""Multiple-choice problems: find the option that a response chooses."""

import re
from collections.abc import Iterator

from thinklab.errors import InputError
from thinklab.grading.base import NO_ANSWER, Grade, Kind, Response
from thinklab.grading.letters import REJECTION, Choice, read_letters
from thinklab.grading.notation import boxes, fold_characters, tidy, with_boxes, without_text_commands
from thinklab.grading.statements import CHOICE_MARKER, MAX_ANSWER_CHARACTERS, statements

_OPTIONS = (
    r"(?<![A-Za-z\d])[*(]{0,3}([A-Z](?:[*)]{0,3}(?:,? and |, |[、和与與])[*(]{0,3}[A-J]){0,9}|[A-J]{2,6})[*)]{0,3}"
)
_VERDICT = re.compile(
    rf"{_OPTIONS}(?: (?:is|are) (?:therefore |thus |both |all )?(?P<the>the )?(?:only )?(?:correct|right|best|answer)"
    r"(?=s? (?:answer|option|choice|one|because|since|as|here)s?\b|s?(?:[.,;!*\n]|$))"
    r"| ?[两兩三四]?[选選]?[项項]?(?:的?(?:[说說]法|表述))?[都均才也]?[是为為]?(?:唯一)?"
    r"(?:正[确確]|[对對](?=[的,.。;]|$)|最(?:佳|合[适適理]|恰[当當])|最?符合(?:[题題]意|要求|[条條]件|(?=[.。]|$)))"
    r"(?P<answer>的?(?:答案|[选選][项項]))?(?!的?[吗嗎么麼话話?]|[与與]否))"
)
_DOUBT = re.compile(
    r"(?i)(?:\b(?:if|whether|n?or|not|think|say|statement)\b|如果|假[设設]|是否|[若或]|[并並]非|不是|以[为為])[^.,。\n]*$"
)
_CORRECTION = re.compile(r"(?i)\b(?:wait|actually|reflection|instead|sorry)\b|等等|更正|其[实實]")
_REFUTED = re.compile(
    r"\W*[A-J]+\W{0,2}[选選]?[项項]?(?:的(?:[话話人]|[同学學考][学學生])|(?:,?但是?[这這])?[是就]?(?:[错錯]|不[对對正符]))"
)
_LINE = re.compile(r"(?m)^[ *#-]{0,6}(?:\(([A-Za-z])\)|([A-Z])[.):](?!\w)|([A-Z])[* ]*$)")
_MENTION = re.compile(
    r"(?<!\w)\(([A-Z])\)|\[\[([A-Z])\]\]|\b(?i:option|choice) \**([A-Z])\b|\*\*\(?([A-Z])(?:[.):][^*\n]{0,200})?\*\*"
    r"|\b(?:is|it's|It's|be|or) ([A-J])(?=[.!]?\s*$| or )"
    r"|[是为為] ?(?:[选選][项項] ?)?([A-J])(?= ?(?:[选選]?[项項])?\s*$)"
)


def find_choice(reply: str, truncated: bool) -> str | None:
    """Return the letters of the last explicit choice or, in a finished reply, of the only option that it names."""
    choice = _chosen(reply, truncated)
    return choice.letters if choice else None


def _chosen(reply: str, truncated: bool) -> Choice | None:
    reply = with_boxes(reply)
    if explicit := list(_explicit(reply, truncated)):
        return max(explicit)[1]
    if truncated:
        return None
    text = reply.strip()[-MAX_ANSWER_CHARACTERS:]
    last_line = text.rpartition("\n")[2]
    others = re.sub(r"\b(?:or|and|[oO]ptions?)\b|\\\w+|[选選]?[项項]|[和或与與]", "", last_line)
    if len(last_line) < 40 and not re.search(r"[a-z]{2}|[\u4e00-\u9fff]", others):
        alone = read_letters(last_line)
        if alone and not re.search(r"[.):] +[^\s(]", last_line):
            return alone
    sentences = [each for each in re.split(r"(?<=[a-z)*][.!?])\s+|[\n。]", text) if not REJECTION.search(each)]
    for named in (_named(_MENTION, sentences[-1:]), _named(_LINE, [text]), _named(_MENTION, sentences)):
        if len(named) == 1:
            return Choice(named.pop())
    return None


def _named(pattern: re.Pattern[str], texts: list[str]) -> set[str]:
    return {"".join(groups).upper() for text in texts for groups in pattern.findall(text)}


def _explicit(reply: str, truncated: bool) -> Iterator[tuple[int, Choice]]:
    """Yield the place and letters of the last choice of each form: statement, box, and "B is correct"."""
    declared = [found for found in (_last_statement(reply, truncated), _last_boxes(reply)) if found]
    yield from declared
    if verdict := _verdicts(reply, truncated, bool(declared)):
        yield verdict


def _last_statement(reply: str, truncated: bool) -> tuple[int, Choice] | None:
    for statement in statements(reply, truncated, CHOICE_MARKER):
        if re.match(r"[^.。\n]{0,12}\?", statement.text) or _REFUTED.match(statement.text):
            continue
        if choice := read_letters(statement.text, statement.cut):
            return statement.start, choice
    return None


def _last_boxes(reply: str) -> tuple[int, Choice] | None:
    """The last box that holds a letter, with those that stand in one list with it."""
    last: tuple[int, Choice] | None = None
    previous_end = 0
    for start, end, content in list(boxes(reply))[-50:]:
        if choice := read_letters(without_text_commands(tidy(content[:200]))):
            gap = re.sub(r"\\(?:text|q?quad)", "", reply[previous_end:start])
            if last and (joined := re.fullmatch(r"[^\w\n]{0,8}|\W{0,8}(?:(or|或)|and|和)\W{0,8}", gap)):
                choice = Choice.of(last[1].letters + choice.letters, last[1].hedged or choice.hedged or bool(joined[1]))
            last, previous_end = (start, choice), end
    return last


def _verdicts(reply: str, truncated: bool, declared: bool) -> tuple[int, Choice] | None:
    """The options that are called correct. Several add up, unless one is "the" answer or comes as a correction."""
    letters, place, previous_end = "", 0, 0
    for verdict in list(_VERDICT.finditer(reply))[-50:]:
        before = reply[max(verdict.start() - 30, 0) : verdict.start()]
        # After a declared answer, "B is correct" is part of the explanation unless it comes as a correction.
        aside = declared and not _CORRECTION.search(before)
        if _DOUBT.search(before) or aside or (truncated and verdict.end() == len(reply)):
            continue
        final = verdict["the"] or verdict["answer"] or re.search(r"(?i)\bonly\b|只有", before)
        if final or _CORRECTION.search(reply, previous_end, verdict.start()):
            letters = ""
        letters += re.sub("[^A-Z]", "", verdict[1])
        place, previous_end = verdict.start(), verdict.end()
    return (place, Choice.of(letters)) if letters else None


def choice_gold(answer: str) -> str | None:
    """Return the letter, or letters, that the gold of a choice problem consists of, if it does."""
    text = fold_characters(answer).strip()
    words = re.findall(r"[^\W和]+", re.sub(r"\\[a-z]+|\band\b", "", text))
    if not all(re.fullmatch(r"[A-Za-z]|[A-J]+", word) for word in words) or not read_letters(text):
        return None
    return Choice.of("".join(words)).letters


def _grade(response: Response, answer: str) -> Grade:
    if (gold := choice_gold(answer)) is None:
        message = f"The gold of a choice problem is a letter, not {answer[:80]!r}. Use kind='math' or kind='exact'."
        raise InputError(message, field="answer")
    if (choice := _chosen(*response)) is None:
        return NO_ANSWER
    return Grade(choice == Choice(gold), choice.letters)


def _read_gold(answer: str) -> str:
    if not (gold := choice_gold(answer)):
        raise ValueError(f"{answer[:60]!r} is no letter, and the row has no options. Give the letter, or another kind")
    return gold


_PROMPT = "{question}\nPlease reason step by step, and end with 'Answer: X', where X is the letter of your choice."
CHOICE = Kind(_PROMPT, _grade, _read_gold)
