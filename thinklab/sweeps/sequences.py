"""The sequence that a rule of a run injects, and how to make a server inject the same."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from thinklab.budgets.rules import Rule


def injected_text(rule: Rule, settings: Mapping[str, Any]) -> str | None:
    """All that `rule` injects at the budget. None if that is nothing, or if the run does not know its text."""
    marker, mechanism = (settings.get("model") or {}).get("think_end"), rule.mechanism
    if rule.label in settings.get("injected", {}):
        return settings["injected"][rule.label]
    if rule.inject is not None:
        return rule.inject if isinstance(rule.inject, str) else None
    if marker is None or mechanism.action != "inject":
        return None
    before, after = mechanism.around_marker
    return (rule.stop_sentence or mechanism.sentence) + before + "\n" * rule.line_break + marker + after


def server_settings(kind: str, sequence: str, model: Mapping[str, Any]) -> list[str]:
    """How to start each server of a rule, for a shell. Empty where the sequence goes into the request instead."""
    if kind == "operator":
        return [
            f"FastDeploy: export FD_LIMIT_THINKING_CONTENT_TRUNCATE_STR={_quoted(sequence)}",
            f"thinklab serve: --think-truncate-prompt {_quoted(sequence)}",
        ]
    if kind == "vllm":
        config = {"reasoning_start_str": model.get("think_start") or "", "reasoning_end_str": sequence}
        return [f"vLLM: --reasoning-config {shlex.quote(json.dumps(config, separators=(',', ':')))}"]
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
