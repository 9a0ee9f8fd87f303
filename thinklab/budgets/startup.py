"""The lines of a shell that start each server so that it holds a budget, and injects a given sequence."""

import json
import re
import shlex
from typing import NamedTuple

from thinklab.budgets.formats import CHANNELS

UNKNOWN_PARSER = "PARSER"


class Setup(NamedTuple):
    """A model, and what its server is to inject at the budget."""

    name: str
    opener: str | None
    marker: str
    sequence: str
    xml_tool_calls: bool = False  # as in `Opening`


class _Parser(NamedTuple):
    marker: str
    family: str  # a pattern for the model's name
    vllm: str
    sglang: str = UNKNOWN_PARSER


# The first that fits is taken. The names are those of vLLM 0.36 and SGLang 1.0.1.
_PARSERS = (
    _Parser("</think>", "deepseek.?v4", "deepseek_v4", "deepseek-v4"),
    # vLLM's deepseek_v3 parser tells the budget no closing marker, so a natural close would be missed.
    _Parser("</think>", "deepseek.?v3", "deepseek_r1", "deepseek-v3"),
    _Parser("</think>", r"\br1\b|qwq", "deepseek_r1", "deepseek-r1"),
    _Parser("</think>", "ernie", "ernie45", "deepseek-r1"),
    _Parser("</think>", "glm", "glm45", "glm45"),
    _Parser("</think>", "kimi", "kimi_k2", "kimi_k2"),
    _Parser("</think>", "minimax", "minimax_m2", "minimax"),
    _Parser("</think>", "nemotron.?3", "nemotron_v3", "nemotron_3"),
    _Parser("</think>", "olmo", "olmo3", "deepseek-r1"),
    _Parser("</think>", "qwen3.*thinking", "qwen3", "qwen3-thinking"),
    _Parser("</think>", "", "qwen3", "qwen3"),
    _Parser("</mm:think>", "", "minimax_m3", "minimax-m3"),
    _Parser("</seed:think>", "", "seed_oss"),
    _Parser("[/THINK]", "", "mistral", "mistral"),
    _Parser("◁/think▷", "", UNKNOWN_PARSER, "kimi"),
    _Parser("<channel|>", "", "gemma4", "gemma4"),
    _Parser("<|END_THINKING|>", "", "cohere_command4", "cohere_command4"),
    _Parser(CHANNELS.end, "", "openai_gptoss", "gpt-oss"),
)


def _parser(setup: Setup) -> _Parser:
    known = (each for each in _PARSERS if each.marker == setup.marker and re.search(each.family, setup.name.lower()))
    return next(known, _Parser(setup.marker, "", UNKNOWN_PARSER))


def vllm(setup: Setup) -> list[str]:
    """Without the parser, vLLM takes only the injected sequence for a close, and injects it again in the response."""
    config = json.dumps({"reasoning_start_str": setup.opener or "", "reasoning_end_str": setup.sequence})
    return [f"--reasoning-parser {_parser(setup).vllm} --reasoning-config {shlex.quote(config)}"]


def vllm_obstacle(setup: Setup) -> str | None:
    if setup.marker == CHANNELS.end != setup.sequence:
        return "with a stop sentence, vLLM misses this model's own close, and injects inside the response"
    return None


def sglang(setup: Setup) -> list[str]:
    """Under many parsers it ignores a request's budget unless it has one of its own, so that outlasts any context."""
    return [
        f"export SGLANG_MAX_THINK_TOKENS={2**30}",
        f"--enable-strict-thinking --reasoning-parser {_parser(setup).sglang}",
    ]


def llamacpp(setup: Setup) -> list[str]:
    """For build 9222, which adds only the marker. Later builds take the request's message in place of this one."""
    message = setup.sequence.removesuffix(setup.marker)
    return [f"--reasoning-budget-message {shell_word(message)}"] if message else []


def llamacpp_ending(setup: Setup) -> str:
    """What later builds add to a request's message."""
    return "\n</think>" if setup.xml_tool_calls and setup.marker == "</think>" else setup.marker


def fastdeploy(setup: Setup) -> list[str]:
    if setup.sequence == setup.marker:
        return []
    return [f"export FD_LIMIT_THINKING_CONTENT_TRUNCATE_STR={shell_word(setup.sequence)}  # before starting FastDeploy"]


def own_server(setup: Setup) -> list[str]:
    return [f"--think-truncate-prompt {shell_word(setup.sequence)}  # a flag of thinklab serve"]


def shell_word(text: str) -> str:
    """One word of bash or zsh, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    named = {"\n": "\\n", "\\": "\\\\", "'": "\\'"}
    parts = (named.get(c) or (c if c.isprintable() else "".join(f"\\x{b:02x}" for b in c.encode())) for c in text)
    return f"$'{''.join(parts)}'"
