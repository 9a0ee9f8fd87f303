"""Groups a log's outputs as the samples of their problems, and works out the prompt that they were made with."""

import re
import warnings
from dataclasses import replace
from typing import NamedTuple

from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Dataset, Problem
from thinklab.errors import InputError, ThinklabWarning
from thinklab.logs.asked import Asked, asked_of
from thinklab.logs.entries import Entry
from thinklab.logs.outputs import FAILED
from thinklab.logs.problems import given_problems, own_problems

_POOLED = "all"
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+[|｜]>")


class Grouped(NamedTuple):
    problems: list[Problem]
    entries: list[list[Entry]]  # of each problem
    prompt: str
    system: str | None
    whole_prompts: bool  # whether these give all that the log shows of the prompts
    lacks_golds: bool  # and the caller did not say so, in which case their column may just have been missed


def usable(entries: list[Entry], model: str | None) -> list[Entry]:
    """The entries of the chosen model, without the requests that failed: those are not wrong answers."""
    names = list(dict.fromkeys(output.model for entry in entries for output in entry.outputs if output.model))
    if model is None and len(names) > 1:
        raise InputError(
            f"the log mixes {len(names)} models ({', '.join(names)}). Pick one, as in model={names[0]!r}, or give "
            f"model={_POOLED!r} to pool their outputs as samples",
            "model",
        )
    if model is not None and (model != _POOLED or model in names):
        short = [name for name in names if str(model).lower() in (name.lower(), name.lower().rpartition("/")[2])]
        if model not in names and len(short) != 1:
            raise InputError(f"the log has no one model {model!r}: it names {', '.join(names) or 'none'}", "model")
        chosen = model if model in names else short[0]
        entries = [replace(entry, outputs=[o for o in entry.outputs if o.model == chosen]) for entry in entries]
    faults: dict[str, list[Entry]] = {}
    for entry in entries:
        for fault in filter(None, (output.fault for output in entry.outputs)):
            faults.setdefault(fault, []).append(entry)
    kept = [replace(entry, outputs=whole) for entry in entries if (whole := [o for o in entry.outputs if not o.fault])]
    if not kept:
        fault, lost = max(faults.items(), key=lambda each: (each[0] != FAILED, len(each[1])))
        cause = "is empty or failed" if fault == FAILED else f"has {fault}"
        raise InputError(f"{lost[0].where}: this output {cause}, and no other can be used either")
    if not any(output.reasoning or output.text.strip() for entry in kept for output in entry.outputs):
        raise InputError(f"{kept[0].where}: this output is empty or failed, like all the others")
    for fault, lost in faults.items():
        if fault != FAILED:  # these may be just the long or the wrong ones, so leaving them out would bias the rest
            raise InputError(f"{lost[0].where}: this output has {fault}. Mend or remove such rows ({len(lost):,})")
    if lost := faults.get(FAILED, []):
        _warn(f"left out {len(lost):,} empty or failed outputs, the first at {lost[0].where}")
    return kept


def group(entries: list[Entry], chat: Chat, data: Dataset | None, kind: str | None) -> Grouped:
    entries = [replace(entry, asked=_unrendered(entry.asked, chat)) for entry in entries]
    found = own_problems(entries, kind) if data is None else given_problems(entries, data)
    problems, groups = list(found), list(found.values())
    kept = {entry.where for each in groups for entry in each}
    if lost := [entry for entry in entries if entry.where not in kept]:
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
    system = next(iter(systems)) if len(systems) == 1 else None
    even = [all(entry.asked == each[0].asked for entry in each) for each in groups]
    problems = [
        # Beside a column of bare questions, one system turn for all is a setting of the run, as the prompt is.
        _with_turns(problem, each[0].asked, shared=system is not None and bool(each[0].question or data))
        if alike or data is None
        else problem
        for problem, each, alike in zip(problems, groups, even, strict=True)
    ]
    whole = all(even) and not any(one.lossy for one in asked)
    lacks_golds = kind is None and data is None and not any(problem.answer for problem in problems)
    return Grouped(problems, groups, prompt or "{question}", system, whole, lacks_golds)


def _with_turns(problem: Problem, asked: Asked, shared: bool) -> Problem:
    """The problem as the conversation that the log shows."""
    if not asked.history and (asked.system is None or shared):
        return problem
    own = asked_of(problem.messages)  # from the caller's data, or from other columns of the log
    if own.history and not asked.history:
        asked = asked._replace(before=(*asked.before, *(t for t in own.before if t in own.history)), after=own.after)
    return replace(problem, messages=asked.with_system(own.system).around(problem.question))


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
            return Asked(found["user"]).with_system(found.groupdict().get("system"))
    return Asked(_CONTROL_TOKEN.sub("", asked.user), lossy=True)


def _prompt(user: str, problem: Problem) -> str | None:
    return user.replace(problem.question, "{question}") if problem.question in user else None
