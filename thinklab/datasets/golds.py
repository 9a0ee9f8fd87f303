"""What a column of gold answers holds, and so which kind of problem it suits."""

import json
import re
from collections.abc import Sequence
from typing import Any

from thinklab.datasets.columns import Table
from thinklab.datasets.tables import candidates, is_blank, key
from thinklab.datasets.values import as_data, as_text
from thinklab.errors import InputError
from thinklab.grading.json_values import find_json

_CODE = re.compile(
    r"^[ \t]*(?:assert\b|def \w+\(|class \w+[(:])|\b(?:assert[\w.]*!?|expect)\(|; *assert ", re.MULTILINE
)
_HEADING = re.compile(r"####(?!#)[^\n]*\S[^\n]*\n\s*\S")  # lines follow it, so it marks no final answer
_FINAL_NUMBER = re.compile(r"####[^\w\n]*\d(?:[\d,./]*\n+The answer is|[^\n]{0,40}\s*\Z)|\\boxed")
_FINAL_LINE = re.compile(rf"####\s*[^\n]{{0,80}}\s*\Z|{_FINAL_NUMBER.pattern}")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}|[\u4e00-\u9fff]{2}")
_CATEGORY = re.compile(r"[^\W\d][\w &/-]+")
_STRUCTURE = re.compile(r'\s*(?:```\w*\s*)?(?:\[\s*)?\{\s*"')
_SHORTEST_CODE = 8
_SENTENCE_END = re.compile(r"[.!?](?:\s|\Z)|[。！？\n]")
_SENTENCE_WORDS, _REPLY_WORDS = 8, 3  # a gold with this many is prose: in a column, and as the assistant's turn


def gold_text(value: Any, *, required: bool = True) -> str:
    """Return a gold as text, in which an object or a list is JSON. Raises ValueError as `as_text` does."""
    if is_blank(value) and not required:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(as_data(value), ensure_ascii=False)
    return as_text(value).strip()


def is_code(answer: str) -> bool:
    """A test may hold `####` as a comment or in a string, where it marks no final answer."""
    if len(answer) < _SHORTEST_CODE:
        return False
    is_marked = _CODE.search(answer) or _HEADING.match(answer, max(answer.rfind("####"), 0))
    return bool(is_marked) and not _FINAL_NUMBER.search(answer)


def is_structured(value: Any) -> bool:
    """Whether a gold is a JSON object, or a list of them."""
    if isinstance(value, str):
        return bool(_STRUCTURE.match(value)) and find_json(value, False) is not None
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(each, dict) for each in value))


def is_gold_object(column: str, value: dict[str, Any]) -> bool:
    """Whether an object is itself the gold. Under a plural, as in SQuAD's `answers`, it only holds golds."""
    if key(column).endswith("s") or not candidates("answer", [column]):
        return False
    return not candidates("answer", [f"{column}.{inner}" for inner in value])


def is_free_text(value: Any, *, is_reply: bool) -> bool:
    """Whether a gold is code or prose with no final answer, so that no response could equal it."""
    if not isinstance(value, str) or len(value) < _SHORTEST_CODE:
        return False
    if is_code(value):
        return True
    words = 0 if _FINAL_LINE.search(value) else len(_WORD.findall(value))
    # A long list of words, as in a sorting task, is still a short answer.
    return words >= _REPLY_WORDS if is_reply else words >= _SENTENCE_WORDS and bool(_SENTENCE_END.search(value))


def are_categories(values: Sequence[Any]) -> bool:
    """Whether a column holds names such as "algebra", as opposed to numbers, formulas or the letters of options."""
    texts = [value.strip() if isinstance(value, str) else "" for value in values if not is_blank(value)]
    return bool(texts) and all(_CATEGORY.fullmatch(text) and not re.fullmatch("[A-J ]+", text) for text in texts)


def are_maths(values: Sequence[Any]) -> bool:
    """Whether most of a column are numbers, or worked solutions that state their answer."""
    texts = [str(value) for value in values]
    return 2 * sum(bool(_FINAL_LINE.search(text) or re.fullmatch(r"[-\d.,/$% ]+", text)) for text in texts) > len(texts)


def doubtful_labels(source: str, column: str, example: str) -> InputError:
    return InputError(
        f"{source}: the column {column!r} holds words such as {example!r}, which may be golds or only topics. If they "
        "are the golds, give kind='exact'. Otherwise name the golds with answer=, or give kind='open'.",
        "kind",
    )


def refuse_doubtful_numbers(table: Table, golds: list[str]) -> None:
    """Refuse a spreadsheet's spellings that the maths grader reads another way."""
    if not re.fullmatch(r"[-\d.,()\s]+", "".join(golds)) or "".join(golds).isdigit():
        return
    doubts = {}
    if not all(gold.startswith("(") for gold in golds):  # those would be the numbers of options
        doubts[r"\([\d.]+\)|[\d.,]+-"] = "may be a negative number. Write it with a minus sign before it, or bare"
    if any(re.fullmatch(r"-?(?:[\d.\s]+,\d{1,2}|0,\d+)", gold) for gold in golds):
        doubts[r"-?[1-9]\d{0,2}[.,]\d{3}"] = (
            "is ambiguous, since other answers have a decimal comma. Write decimals with a point, and thousands bare"
        )
    for pattern, doubt in doubts.items():
        for (place, _), gold in zip(table.rows, golds, strict=True):
            if re.fullmatch(pattern, gold):
                raise InputError(
                    f"{table.name}, {place}: the answer {gold!r} {doubt}. Or give kind='exact' to compare texts.",
                    "kind",
                )
