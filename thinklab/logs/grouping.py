"""Makes problems of a log's entries. The outputs for one question are its samples."""

import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from thinklab.chat.prompts import Chat
from thinklab.datasets.options import distractor_columns, option_columns
from thinklab.datasets.problems import Dataset, Problem
from thinklab.datasets.records import to_problems
from thinklab.datasets.tables import Layout, is_blank
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.math.comparison import gold_of, read_answer
from thinklab.logs.entries import Entry
from thinklab.logs.outputs import Asked

NO_QUESTION = "(the log does not hold the question)"
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+[|｜]>")


class Grouped(NamedTuple):
    problems: list[Problem]
    entries: list[list[Entry]]  # of each problem
    prompt: str
    system: str | None
    whole_prompts: bool  # whether `system` and `prompt` give all that the log shows of the prompts


def usable(entries: list[Entry], model: str | None) -> list[Entry]:
    """The entries of the chosen model, without the requests that failed: those are not wrong answers."""
    names = list(dict.fromkeys(output.model for entry in entries for output in entry.outputs if output.model))
    if model is not None:
        short = [name for name in names if str(model).lower() in (name.lower(), name.lower().rpartition("/")[2])]
        if model not in names and len(short) != 1:
            raise InputError(f"the log has no one model {model!r}: it names {', '.join(names) or 'none'}", "model")
        chosen = model if model in names else short[0]
        entries = [replace(entry, outputs=[o for o in entry.outputs if o.model == chosen]) for entry in entries]
    kept, failed = [], []
    for entry in entries:
        whole = [o for o in entry.outputs if o.finish != "failed" and (o.reasoning or o.text.strip())]
        failed += [entry] * (len(entry.outputs) - len(whole))
        kept += [replace(entry, outputs=whole)] if whole else []
    if not kept:
        raise InputError(f"{failed[0].where}: this output, like all the others, is empty or failed")
    if failed:
        _warn(f"left out {len(failed):,} empty or failed outputs, the first at {failed[0].where}")
    return kept


def group(entries: list[Entry], chat: Chat, data: Dataset | None, kind: str | None) -> Grouped:
    entries = [replace(entry, asked=_unrendered(entry.asked, chat)) for entry in entries]
    if data is None:
        groups = list(_with_golds(_by_question(entries)))
        problems = _problems(groups, kind) if groups else []
    else:
        matched = _match(entries, data)
        problems, groups = list(matched), list(matched.values())
    kept = {id(entry) for each in groups for entry in each}
    if lost := [entry for entry in entries if id(entry) not in kept]:
        cause = "has no gold answer" if data is None else f"matches no one problem of {data.name} by question or id"
        if not kept:
            raise InputError(
                f"{lost[0].where} {cause}, like all the other rows. Name the columns with answer=, question= and id=, "
                "or give the problems with data=",
                "answer",
            )
        _warn(f"left out {len(lost):,} of {len(entries):,} rows: {lost[0].where}, the first, {cause}")

    asked = [each[0].asked for each in groups]
    prompts = {_prompt(one.user, problem) for one, problem in zip(asked, problems, strict=True) if one.user}
    prompt = prompts.pop() if len(prompts) == 1 else None
    if prompt is None:  # no one text leads from the questions to what was asked, so that becomes the question
        problems = [replace(p, question=one.user or p.question) for one, p in zip(asked, problems, strict=True)]
        prompt = data.prompt if data is not None and not any(one.user for one in asked) else None
    systems = {entry.asked.system for each in groups for entry in each}
    uneven = any(entry.asked.more or entry.asked.user != each[0].asked.user for each in groups for entry in each)
    system = next(iter(systems)) if len(systems) == 1 else None
    return Grouped(problems, groups, prompt or "{question}", system, len(systems) == 1 and not uneven)


def _warn(message: str) -> None:
    warnings.warn(message, ThinklabWarning, stacklevel=5)


def _unrendered(asked: Asked, chat: Chat) -> Asked:
    """Takes the chat template off a prompt that was logged with it."""
    if asked.user is None or not _CONTROL_TOKEN.search(asked.user):
        return asked
    system, user = {"role": "system", "content": "\0system\0"}, {"role": "user", "content": "\0user\0"}
    for messages in ([user], [system, user]):
        try:
            pattern = re.escape(chat.template.render(messages, {}))
        except InputError:  # some templates take no system message
            continue
        found = re.fullmatch(re.sub("\0(system|user)\0", r"(?P<\1>.*?)", pattern, count=2), asked.user, re.DOTALL)
        if found and not any(map(_CONTROL_TOKEN.search, found.groups())):
            return Asked(found["user"], found.groupdict().get("system"))
    return Asked(_CONTROL_TOKEN.sub("", asked.user), more=True)


def _prompt(user: str, problem: Problem) -> str | None:
    return user.replace(problem.question, "{question}") if problem.question in user else None


def _folded(text: str | None) -> str:
    return " ".join((text or "").split())


def _by_question(entries: list[Entry]) -> list[list[Entry]]:
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        options = [entry.others[name] for name in option_columns(list(entry.others)) if len(name) > 1]
        question = _folded(entry.question or entry.asked.user)
        key = (question, json.dumps(options, default=str)) if question else (entry.id or entry.where,)
        groups.setdefault(key, []).append(entry)
    return list(groups.values())


def _with_golds(groups: list[list[Entry]]) -> Iterator[list[Entry]]:
    """The groups that have a gold, on any of their rows. Rows that disagree on it are apart only if their ids are."""
    for entries in groups:
        golds: dict[str, list[Entry]] = {}
        for entry in entries:
            if entry.answer:
                golds.setdefault(read_answer(gold_of(entry.answer)).label, []).append(entry)
        if len(golds) == 1:
            yield entries
        elif golds:
            ids = [each for alike in golds.values() for each in {entry.id for entry in alike}]
            if None in ids or len(set(ids)) < len(ids):
                first, second, *_ = (alike[0] for alike in golds.values())
                raise InputError(
                    f"{second.where}: the gold {second.answer!r:.40} differs from {first.answer!r:.40} for the same "
                    f"question at {first.where}. If that column holds the model's answers, name the golds with answer=",
                    "answer",
                )
            yield from golds.values()


def _problems(groups: list[list[Entry]], kind: str | None) -> list[Problem]:
    """Columns that never differ within a problem are its metadata. Ids serve only if they name problems, not rows."""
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
        answers.append(next(entry.answer for entry in entries if entry.answer))
        row = {name: value for name, value in first.others.items() if name not in dropped and not is_blank(value)}
        row |= {"question": first.question or first.asked.user or NO_QUESTION, "answer": answers[-1]}
        rows.append((first.place, row | {"id": first.id if own_ids else f"p{number}"}))
    if kind is None and "kind" not in names and all(re.fullmatch(r"\(?[A-J]\)?", text.strip()) for text in answers):
        kind = "choice"
    files = " or ".join(dict.fromkeys(entries[0].file for entries in groups))
    return to_problems(rows, files, Layout("question", "answer", "id"), kind=kind)


def _match(entries: list[Entry], data: Dataset) -> dict[Problem, list[Entry]]:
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
            named = named if named in found else found[0] if len(found) == 1 else None
        if named:
            matched.setdefault(named, []).append(entry)
    return matched
