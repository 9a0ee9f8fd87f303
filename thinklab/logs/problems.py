"""Makes a problem of each group of a log's entries, or finds it among the problems that the caller gave."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from thinklab.datasets import context, golds
from thinklab.datasets.columns import Table
from thinklab.datasets.options import distractor_columns, option_columns
from thinklab.datasets.problems import Dataset, Problem
from thinklab.datasets.records import to_problems
from thinklab.datasets.tables import Layout, is_blank, key
from thinklab.errors import InputError
from thinklab.grading.kinds import KINDS
from thinklab.grading.math.comparison import gold_of, read_answer
from thinklab.logs.asked import asked_of
from thinklab.logs.entries import Entry

NO_QUESTION = "(the log does not hold the question)"
Groups = list[list[Entry]]


def own_problems(entries: list[Entry], kind: str | None) -> dict[Problem, list[Entry]]:
    """A log with no gold at all has open problems. In any other, a question without a gold is left out."""
    labels = all(key(entry.answer_column or "") == "label" for entry in entries)
    labels = labels and golds.are_categories([entry.answer for entry in entries])
    if labels and kind == "open":
        entries = [replace(entry, answer=None, others=entry.others | {"label": entry.answer}) for entry in entries]
    if kind is None and not any(entry.answer for entry in entries):
        kind = "open"
    table = Table([(entry.place, entry.others | {"question": "?"}) for entry in entries], entries[0].file)
    # A logged prompt has its passage in it already.
    passages = [] if any(entry.asked.user for entry in entries) else context.passage_columns(table, table.names, None)
    groups = _by_question(entries, [*passages, *context.turn_columns(table, table.names)])
    groups = groups if kind == "open" else list(_with_golds(groups))
    problems = _problems(groups, kind, passages) if groups else []
    if labels and kind is None:
        raise golds.doubtful_labels(entries[0].file, "label", problems[0].answer)
    return dict(zip(problems, groups, strict=False))  # a spreadsheet's last row, "Total", makes no problem


def _folded(text: str | None) -> str:
    return " ".join((text or "").split())


def _by_question(entries: list[Entry], columns: list[str]) -> Groups:
    """One question is several problems if it has other options, another passage or other turns before it."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        options = [name for name in option_columns(list(entry.others)) if len(name) > 1]
        question = _folded(entry.question or entry.asked.user)
        parts = [question, entry.asked.before, entry.asked.after, *map(entry.others.get, [*options, *columns])]
        groups.setdefault(json.dumps(parts if question else entry.id or entry.where, default=str), []).append(entry)
    return list(groups.values())


def _with_golds(groups: Groups) -> Iterator[list[Entry]]:
    """The groups that have a gold, on any of their rows. Rows that disagree on it are apart only if their ids are."""
    for entries in groups:
        by_gold: dict[str, list[Entry]] = {}
        for entry in entries:
            if entry.answer:
                by_gold.setdefault(read_answer(gold_of(entry.answer)).label, []).append(entry)
        if len(by_gold) == 1:
            yield entries
        elif by_gold:
            ids = [each for alike in by_gold.values() for each in {entry.id for entry in alike}]
            if None in ids or len(set(ids)) < len(ids):
                first, second, *_ = (alike[0] for alike in by_gold.values())
                raise InputError(
                    f"{second.where}: the gold {second.answer!r:.40} differs from {first.answer!r:.40} for the same "
                    f"question at {first.where}. If that column holds the model's answers, name the golds with answer=",
                    "answer",
                )
            yield from by_gold.values()


def _problems(groups: Groups, kind: str | None, passages: list[str]) -> list[Problem]:
    """Columns that never differ within a problem are its own. Ids serve only if they name problems, not rows."""
    names = list(dict.fromkeys(name for entries in groups for entry in entries for name in entry.others))
    varying = {
        name
        for entries in groups
        for entry in entries[1:]
        for name in names
        if entry.others.get(name) != entries[0].others.get(name)
    }
    # Options that would be shuffled anew no longer have the letters that the outputs speak of.
    dropped = varying.union(distractor_columns(names), ("question", "answer", "id"))
    ids = [{entry.id for entry in entries} for entries in groups]
    own_ids = all(len(each) == 1 and None not in each for each in ids) and len(set().union(*ids)) == len(ids)
    rows, answers = [], []
    for number, entries in enumerate(groups):
        first = entries[0]
        answers.append(next((entry.answer for entry in entries if entry.answer), ""))
        row = {name: value for name, value in first.others.items() if name not in dropped and not is_blank(value)}
        row |= {"question": first.question or first.asked.user or NO_QUESTION, "answer": answers[-1]}
        rows.append((first.place, row | {"id": first.id if own_ids else f"p{number}"}))
    unstated = kind is None and "kind" not in names
    if unstated and all(re.fullmatch(r"\(?[A-J]\)?", text.strip()) for text in answers):
        kind = "choice"
    files = " or ".join(dict.fromkeys(entries[0].file for entries in groups))
    present = tuple(name for name in passages if any(name in row for _, row in rows))
    problems = to_problems(rows, files, Layout("question", "answer", "id", context=present), kind=kind)
    if unstated and all(re.fullmatch(r"[A-J](?:, ?[A-J])*", text.strip()) for text in answers):
        read_gold = KINDS["choice"].read_gold
        return [p if p.kind == "choice" else replace(p, answer=read_gold(p.answer), kind="choice") for p in problems]
    return problems


def given_problems(entries: list[Entry], data: Dataset) -> dict[Problem, list[Entry]]:
    """By question where the log has it, since row numbers easily pass for another dataset's ids."""
    by_id = {problem.id: problem for problem in data}
    by_question: dict[str, list[Problem]] = {}
    for problem in data:
        by_question.setdefault(_folded(problem.question), []).append(problem)
    matched: dict[Problem, list[Entry]] = {}
    for entry in entries:
        named = by_id.get(entry.id or "")
        if text := _folded(entry.question or entry.asked.user):
            if text not in by_question:  # the question with instructions around it, or without its options
                within = max((question for question in by_question if question in text), key=len, default=None)
                longer = (p for question, some in by_question.items() if question.startswith(text) for p in some)
                found = by_question[within] if within else list(longer)
            else:
                found = by_question[text]
            found = _same_conversation(entry, found)
            named = named if named in found else found[0] if len(found) == 1 else None
        if named:
            matched.setdefault(named, []).append(entry)
    return matched


def _same_conversation(entry: Entry, problems: list[Problem]) -> list[Problem]:
    """Of the problems that end as the entry does, those whose earlier turns do not differ from its."""
    if entry.asked.user is None:
        return problems
    turns = [(problem, asked_of(problem.messages)) for problem in problems]
    alike = [(problem, own) for problem, own in turns if own.history == entry.asked.history]
    alike = alike or [(problem, own) for problem, own in turns if not own.history or not entry.asked.history]
    return [problem for problem, own in alike if own.system == entry.asked.system] or [problem for problem, _ in alike]
