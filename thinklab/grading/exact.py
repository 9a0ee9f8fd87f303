"""Find and compare answers that are plain text."""

import re

from thinklab.grading.base import NO_ANSWER, Grade, Kind, Response
from thinklab.grading.notation import boxes, fold_characters, unwrap, with_boxes
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS, Statement, statements

_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox)\{([^{}]*)\}")
_STOP = re.compile(r"[.!](?=[*\"']{0,2}(?:\s|$))|。|,? (?:because|since) ")
_ENCLOSED = re.compile(r'\*\*[^*]+\*\*|"[^"]+"|`[^`]+`')
_BRACKETED = re.compile(r"\[{1,2}([^\W\d][^\[\],]*)\]{1,2}|【([^【】]+)】")  # [1] may be a list, and is no 1


def normalise(text: str) -> str:
    """Drop what never tells two answers apart: case, spacing, emphasis, quotes and a full stop."""
    return " ".join(unwrap(fold_characters(text)).split()).casefold() or text.strip()


def find_exact_answer(reply: str, truncated: bool, gold: str) -> str | None:
    """Return the last box or statement or, in a finished reply that has neither, its last line."""
    if not truncated and normalise(reply) == gold:
        return reply
    found = [(start, _TEXT.sub(r"\1", content)) for start, _, content in list(boxes(reply))[-1:]]
    for statement in statements(reply, truncated):
        if text := _stated(statement, gold):
            found.append((statement.start, text))
            break
    if found:
        return max(found)[1]
    if truncated:
        return None
    return reply.strip().rpartition("\n")[2][:MAX_ANSWER_CHARACTERS] or None


def _stated(statement: Statement, gold: str) -> str | None:
    line, ended, _ = statement.text.partition("\n")
    if r"\boxed" in line:
        return None
    ends = [stop.start() for stop in _STOP.finditer(line)][:20]
    if ended or not statement.cut:
        ends.append(len(line))
    readings = [line[:end] for end in ends]
    if (enclosed := _ENCLOSED.match(line)) and not re.match(r",? (?:or|and)\b", line[enclosed.end() :]):
        readings.insert(0, enclosed[0])
    readings = [text.replace("**", "") if text.count("**") == 1 else text for text in readings]
    # A full stop may belong to the answer, as in "St. Louis".
    return next((text for text in readings if normalise(text) == gold), readings[0].strip() if readings else None)


def _grade(response: Response, answer: str) -> Grade:
    gold = normalise(answer)
    found = find_exact_answer(with_boxes(response.text), response.truncated, gold)
    if found is None or not (text := normalise(found)):
        return NO_ANSWER
    if text != gold and (bracketed := _BRACKETED.fullmatch(text)):
        text = normalise(bracketed[1] or bracketed[2])
    return Grade(text == gold, answer.strip() if text == gold else text[:MAX_ANSWER_CHARACTERS])


EXACT = Kind("{question}\nPlease reason step by step, and end with 'Answer: ' followed by the answer alone.", _grade)
