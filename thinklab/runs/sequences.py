"""The sequence that a rule of a run injects, and how to make a server inject the same."""

import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from thinklab.budgets.rules import Rule

_COMMAND = "\n    "


def with_commands(text: str, commands: Iterable[str]) -> str:
    """A note that ends in commands, each indented on a line of its own. Whatever shows it must not wrap those."""
    return _COMMAND.join([text, *commands])


def text_and_commands(note: str) -> tuple[str, list[str]]:
    text, *commands = note.split(_COMMAND)
    return text, commands


def is_by_chat(settings: Mapping[str, Any]) -> bool:
    """Whether the server itself held the budgets, so that it injected what it was started with."""
    return str((settings.get("model") or {}).get("requests")).startswith("chat")


def closing_marker(settings: Mapping[str, Any]) -> str:
    return (settings.get("model") or {}).get("think_end") or "</think>"


def injected_text(rule: Rule, settings: Mapping[str, Any]) -> str | None:
    """All that `rule` injects at the budget. None if that is nothing, or if the run does not know its text."""
    marker, mechanism = closing_marker(settings), rule.mechanism
    if rule.label in settings.get("injected", {}):
        return settings["injected"][rule.label]
    if rule.inject is not None:
        return rule.inject if isinstance(rule.inject, str) else None
    if mechanism.action != "inject":
        return None
    before, after = mechanism.around_marker
    return (rule.stop_sentence or mechanism.sentence) + before + "\n" * rule.line_break + marker + after


def server_settings(kind: str, sequence: str, model: Mapping[str, Any]) -> list[str]:
    """How to start each server of a rule, for a shell. Empty where the sequence goes into the request instead."""
    if kind == "operator":
        return [
            f"export FD_LIMIT_THINKING_CONTENT_TRUNCATE_STR={_quoted(sequence)}  # before starting FastDeploy",
            f"--think-truncate-prompt {_quoted(sequence)}  # a flag of thinklab serve",
        ]
    if kind == "vllm":
        config = {"reasoning_start_str": model.get("think_start") or "", "reasoning_end_str": sequence}
        return [f"--reasoning-config {shlex.quote(json.dumps(config))}  # a flag of vllm serve"]
    return []


def inject_flag(sequence: str) -> str:
    return f"--inject {_quoted(sequence)}"


def _quoted(text: str) -> str:
    """One word of bash or zsh, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    named = {"\n": "\\n", "\\": "\\\\", "'": "\\'"}
    parts = (named.get(c) or (c if c.isprintable() else "".join(f"\\x{b:02x}" for b in c.encode())) for c in text)
    return f"$'{''.join(parts)}'"
