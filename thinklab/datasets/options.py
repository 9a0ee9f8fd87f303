"""Find the options of multiple-choice rows, and the letter that each answer means."""

import ast
import contextlib
import hashlib
import json
import re
from string import ascii_uppercase
from typing import Any

from thinklab.datasets.columns import Table
from thinklab.datasets.tables import Layout, candidates, is_blank, key
from thinklab.datasets.values import as_text
from thinklab.errors import InputError
from thinklab.grading.choice import choice_gold

Options = list[tuple[str, str]]  # the source's label for each option, and its text


def rank(seed: int, *names: str) -> bytes:
    """Return a sort key that shuffles alike on every machine and version, whatever else is in the list."""
    return hashlib.blake2b(json.dumps([seed, *names]).encode(), digest_size=8).digest()


def distractor_columns(names: list[str]) -> list[str]:
    """Return the columns of wrong answers, as GPQA has them."""
    return [name for name in names if re.fullmatch(r"(?:incorrectanswer|distractor)\d+", key(name))]


def option_columns(names: list[str]) -> list[str]:
    """Return the one column that lists the options, or the columns that hold one each."""
    if listed := candidates("options", names):
        return [listed[0], *(name for name in names if key(name) == "choiceslabel")]
    keys = {key(name): name for name in names}
    for prefix in ("", "option", "options", "choice", "choices"):
        for labels in (ascii_uppercase.lower(), *(["123456789"] if prefix else [])):
            count = next((at for at, label in enumerate(labels) if prefix + label not in keys), len(labels))
            if count >= 2:
                return [keys[prefix + label] for label in labels[:count]]
    return []


def columns_of(table: Table, others: list[str], layout: Layout) -> tuple[list[str], list[str]]:
    """Return the columns of the options, and those of the wrong answers."""
    listed = option_columns(others)
    if layout.answer is not None and set(listed) & set(candidates("answer", table.names, layout.answer)):
        listed = []
    return listed, distractor_columns(others)


def answers_beside_label(table: Table, layout: Layout) -> list[str]:
    """Return the column `answers` if it lists the options, of which `label` picks one, as in ReClor."""
    if layout.answer not in (None, "label") or not {"answers", "label"} <= set(table.names):
        return []
    picks = (
        isinstance(listed, list) and len(listed) > 1 and type(label) is int and 0 <= label < len(listed)
        for listed, label in zip(table.values("answers"), table.values("label"), strict=True)
    )
    return ["answers"] if all(picks) else []


def shuffled(options: Options, problem_id: str, seed: int) -> tuple[Options, str]:
    """Return options whose first is the right one in another order, and the letter that it then has."""
    order = sorted(range(len(options)), key=lambda place: rank(seed, problem_id, str(place)))
    return [options[place] for place in order], ascii_uppercase[order.index(0)]


def several(answer: Any) -> list[Any]:
    """Return the parts of a gold that lists several options, also where the list was saved into one cell."""
    if isinstance(answer, str) and re.fullmatch(r"""\[\s*(['"])[A-Z]\1(?:,?\s*\1[A-Z]\1)*\s*\]""", answer.strip()):
        return re.findall("[A-Z]", answer)
    return answer if isinstance(answer, list) and answer else [answer]


def are_letters(answer: Any) -> bool:
    return all(isinstance(part, str) and re.fullmatch("[A-J]", part.strip()) for part in several(answer))


def without_tight_labels(options: Options) -> Options:
    """Take off the labels in "(A)Paris", "a ) Paris" or "A、巴黎", if every option has its own."""
    bare = [
        re.fullmatch(rf"(?is)[(（\[]?{letter} ?[.):\]）．、：]\s*(\S.*)", text)
        for letter, (_, text) in zip(ascii_uppercase, options, strict=False)
    ]
    return (
        [(label, found[1]) for (label, _), found in zip(options, bare, strict=True) if found] if all(bare) else options
    )


def read_options(row: dict[str, Any], columns: list[str]) -> Options:
    """Return a row's options, or raise ValueError with the end of a sentence about them."""
    values = [row.get(column) for column in columns]
    labels = None
    if len(columns) == 1 or candidates("options", columns):
        labels, values = (values[1] if len(values) > 1 else None), _listed(values[0])
        if values and all(isinstance(each, dict) and "text" in each for each in values):
            labels, values = [each.get("label") for each in values], [each["text"] for each in values]
    while values and is_blank(values[-1]):
        values = values[:-1]
    if len(values) == 1 or len(values) > len(ascii_uppercase):
        raise ValueError(f"has {len(values)} options, where 2 to {len(ascii_uppercase)} are expected")
    if any(map(is_blank, values)):
        raise ValueError("has an empty option. Fill it in")
    texts = [as_text(value).strip() for value in values]
    # Options that come as "A. Paris" would get their letter twice.
    bare = [
        re.fullmatch(rf"(?s)\(?{letter}[.):] +(.+)", text) for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    texts = [found[1] for found in bare if found] if all(bare) else texts
    return [(str(label or ""), text) for label, text in zip(labels or [None] * len(texts), texts, strict=True)]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):  # a list that was saved into one cell
        if re.fullmatch(r"(?s)\['.*'\s+'.*'\]", value) and "', '" not in value:  # NumPy prints no commas
            value = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", value)
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
                if isinstance(parsed := parse(value), list):
                    return parsed
        if len(parts := value.split("\n" if "\n" in value else "|")) > 1:
            return parts
    if isinstance(value, list) or is_blank(value):
        return value if isinstance(value, list) else []
    raise ValueError(f'has options that are no list ({value!r:.60}). Write them as ["first", "second"]')


def with_options(question: str, options: Options) -> str:
    """Return the question, followed by its lettered options."""
    lines = (f"{letter}. {text}" for letter, (_, text) in zip(ascii_uppercase, options, strict=False))
    return question.rstrip() + "\n\n" + "\n".join(lines) if options else question


def _readings(answer: str, options: Options) -> dict[str, str]:
    """Return the letter that an answer means under each way of writing answers that fits it."""
    letters = ascii_uppercase[: len(options)]
    readings = {}
    labels, texts = [label for label, _ in options], [text for _, text in options]
    if answer in labels:
        readings["letter"] = letters[labels.index(answer)]
    elif (at := _labelled(answer, options)) is not None:
        readings["letter"] = letters[at]
    elif (letter := choice_gold(answer)) and set(letter) <= set(letters):
        readings["letter"] = letter
    if texts.count(answer) == 1:
        readings["option's text"] = letters[texts.index(answer)]
    for first in (0, 1):
        if re.fullmatch("[0-9]{1,2}", answer) and 0 <= int(answer) - first < len(options):
            readings[f"position from {first}"] = letters[int(answer) - first]
    return readings


def _labelled(answer: str, options: Options) -> int | None:
    """Return the place of the option that an answer such as "(B)Paris" gives with its label."""
    found = re.fullmatch(r"(?is)[(（\[]?([A-Z]) ?[.):\]）．、：]\s*(\S.*)", answer)
    at = ascii_uppercase.find(found[1].upper()) if found else -1
    return at if found and 0 <= at < len(options) and options[at][1] == found[2] else None


def answer_letters(entries: list[tuple[str, str, Options]], name: str, from_zero: bool) -> list[str]:
    """Return the letter for each (place, answer, options), under the one way of writing answers that fits all."""
    readings = [_readings(answer, each) for _, answer, each in entries]
    fitting = ["letter", "option's text", "position from 0", "position from 1"]
    for (place, answer, _), reading in zip(entries, readings, strict=True):
        if not (fitting := [way for way in fitting if way in reading]):
            cause = "is not written as the answers above it are" if reading else "is none of the row's options"
            raise InputError(f"{name}, {place}: the answer {answer[:60]!r} {cause}. Give the option's letter.")
    if fitting[0] == "letter" or (from_zero and "position from 0" in fitting):
        fitting = ["letter" if fitting[0] == "letter" else "position from 0"]
    for (place, answer, _), reading in zip(entries, readings, strict=True):
        if len({reading[way] for way in fitting}) > 1:
            ways = " or ".join(f"the {way} ({reading[way]})" for way in fitting)
            raise InputError(
                f"{name}, {place}: the answer {answer!r} may be {ways}. "
                "Give letters, or name the column answer_index if it counts from 0."
            )
    return [reading[fitting[0]] for reading in readings]
