"""What a request cannot carry: how its server must be started, and what its messages must hold."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pandas as pd

from thinklab.budgets.dialect import PRESENCE, BudgetFields, Server
from thinklab.budgets.fields import Json
from thinklab.budgets.formats import KNOWN_PAIRS
from thinklab.budgets.request import Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import UNKNOWN_SERVER
from thinklab.budgets.services import STREAM
from thinklab.budgets.startup import UNKNOWN_PARSER, Setup, shell_word
from thinklab.datasets.problems import Problem
from thinklab.grading.kinds import KINDS
from thinklab.runs.notes import exact_json, with_commands
from thinklab.runs.settings import ModelSettings, Settings

_USUAL_MARKERS = ("<think>", "</think>")


def of_budget(
    server: Server, rule: Rule | None, setup: Setup, models_sequence: str | None, model: ModelSettings
) -> Iterator[str]:
    """`rule` is the one whose thinking budget the server holds, if any."""
    opener, marker = model.think_start, model.closing_marker
    if server.takes_rules and model.think_end and KNOWN_PAIRS.get(opener or "") != marker:
        flags = (f"--think-{end} {shell_word(text)}" for end, text in (("start", opener), ("end", marker)) if text)
        yield with_commands("Start the server with the run's markers:", [" ".join(flags)])
    if rule is None or (fields := server.fields_for(rule.kind)) is None:
        return
    yield from _of_startup(server, fields, setup)
    if server.name == UNKNOWN_SERVER.name:
        yield "thinklab does not know this server. Check with `thinklab audit` that it keeps this budget."
    elif not server.takes_rules and model.think_end and model.markers != _USUAL_MARKERS:
        yield f"The server must know the markers {opener!r} and {marker!r}. Check that with `thinklab audit`."
    if setup.sequence == marker and models_sequence and not fields.sentence:
        yield f"The server must inject the bare marker: the cell did not use the model's sequence, {models_sequence!r}."


def _of_startup(server: Server, fields: BudgetFields, setup: Setup) -> Iterator[str]:
    lines, title, sequence = fields.startup(setup), server.title, setup.sequence
    if not fields.sentence and sequence != setup.marker:
        if not server.takes_rules:
            yield f"Left at its own default, {title} injects the bare marker, and these figures do not hold."
        text = f"The server itself must be set to inject {sequence!r}"
    elif fields.has_own_sentence and lines:
        text = (
            f"Some builds of {title} ignore the request's {fields.sentence}. Left at their own default, they inject "
            f"the bare marker, and these figures do not hold. For the cell's {sequence!r}, also start it with this"
        )
    elif lines:
        text = f"These figures hold only if {title} is started with this"
    else:
        return
    if any(f"--reasoning-parser {UNKNOWN_PARSER}" in line for line in lines):
        text += f", where {UNKNOWN_PARSER} is its name for this model's format"
    yield with_commands(text + (":" if lines else "."), lines)


def sampling_fields(server: Server, settings: Settings) -> Json:
    """The run's sampling in the server's spelling, with the options off that would otherwise be on."""
    given = {name: value for name, value in settings.sampling.items() if value is not None}
    unwanted = (server.names.get(name, name) for name in (*server.on_by_default, *settings.unapplied_sampling))
    off = {name: server.neutral[name] for name in unwanted if name in server.neutral}
    if settings.model.by_usage:  # it left the rest to the service
        return off | server.asked(given)
    return server.filters(sampling := Sampling(**given)) | off | server.extras(sampling) if given else {}


def _of_sampling(server: Server, settings: Settings) -> Iterator[str]:
    fields, sampling = sampling_fields(server, settings), Sampling().override(**settings.sampling)
    if lines := [f"PARAMETER {name} {fields[name]}" for name in server.modelfile if name in fields]:
        yield with_commands(
            f"{server.title}'s OpenAI route drops these, so put them into the model's Modelfile:", lines
        )
    measured_there = server.name == settings.model.backend
    for name, difference in server.differences(sampling).items():
        # Forks on the server have its order of the filters too, but their presence penalty may be made to match ours.
        if not (measured_there and (settings.model.by_chat or name != PRESENCE)):
            yield f"{difference}, so its outputs may differ. To measure that, connect to it with chat_only=True."
    if not measured_there and (ignored := sorted(sampling.extras.keys() & server.may_ignore)):
        yield f"For many models, {server.title} ignores {' and '.join(ignored)}. Check that with `thinklab audit`."


def of_request(server: Server, request: Json, settings: Settings, samples: pd.DataFrame) -> Iterator[str]:
    yield from _of_sampling(server, settings)
    if STREAM in settings.observed:
        yield "The service lets this model think only in a stream, so also send stream=True."
    top_k, context = settings.sampling.get("top_k") or 0, settings.model.context
    is_random = bool(settings.sampling.get("temperature"))
    if is_random and top_k > 1 and server.top_k_setting and server.name != settings.model.backend:
        yield with_commands(f"{server.title} applies top_k only if it is started with this:", [server.top_k_setting])
    if is_random and server.no_top_k is None and server.name != settings.model.backend:
        yield f"{server.caveat}. The run had top_k={top_k}."
    if settings.max_tokens is None:
        yield "The log records no max_tokens, so the request sets none but the cell's own."
    if (
        server.lifts_budget
        and (default := server.default_budget)
        and request.get(default.field, -1) == request.get("max_tokens")
    ):
        yield f"Without {default.field}, this model's thinking would be closed at {default.share:.0%} of max_tokens."
    if context and request.get(server.limit_field, 0) >= context and not server.clips_max_tokens:
        yield (
            f"The server may refuse a request whose prompt and max_tokens exceed its context ({context:,}). "
            "If it does, lower max_tokens."
        )
    if server.context_setting:
        longest_prompt = settings.longest_prompt or _largest(samples, "prompt_tokens")
        needed = request.get("max_tokens", _largest(samples, "total_tokens")) + longest_prompt
        needed = min(needed, context or needed)
        yield with_commands(
            f"{server.title}'s default context may be shorter than this needs:", [server.context_setting.format(needed)]
        )


def _largest(samples: pd.DataFrame, column: str) -> int:
    return int(samples[column].fillna(0).max()) if column in samples else 0


def of_prompt(settings: Settings, problems: Iterable[Any], conversations: Collection[Problem]) -> Iterator[str]:
    """The texts are given as JSON strings, which keeps each on one line and ready for a request."""
    if settings.system is not None:
        yield with_commands("The run had this system prompt, so send the same one:", [exact_json(settings.system)])
    if settings.shots:
        shots = exact_json(settings.shots)
        yield with_commands("The run put these turns before each problem, so send the same ones:", [shots])
    if conversations:
        yield "The run sent each conversation whole, with its earlier turns."
    if settings.prompt is not None:
        prompts = {"each question": settings.prompt}
    else:
        kinds = {getattr(problem, "kind", None) for problem in problems}
        prompts = {f"each {name} question": kind.prompt for name, kind in KINDS.items() if name in kinds}
    for what, prompt in prompts.items():
        if prompt != "{question}":
            yield with_commands(
                f"The run put {what} into this user message, so send the same one:", [exact_json(prompt)]
            )
        elif not settings.traces.imported and not conversations:
            yield f"The run sent {what} as the whole user message."
    own_system = any(problem.messages[0]["role"] == "system" for problem in conversations)
    if settings.system is None and not own_system and prompts and not settings.traces.imported:
        yield "It had no system prompt, and adding one may change the results."
