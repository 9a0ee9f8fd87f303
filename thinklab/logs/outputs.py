"""What a log says of one output. The readers of logs raise ValueError with the end of a sentence about the row."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from thinklab.datasets.tables import is_blank

FAILED, HIDDEN = "failed", "thinking that is encrypted or only summarised"
_FINISHES = {
    "stop": "stop eos eos_token end_turn stop_sequence word completed",
    "length": "length max_tokens max_new_tokens max_output_tokens model_length limit model_context_window_exceeded "
    "repetition",
    FAILED: "error abort aborted cancelled timeout content_filter refusal tool_calls tool_use function_call",
}
# Anthropic and Inspect count the cached part of a prompt apart from `input_tokens`.
_CACHED = "cache_read_input_tokens cache_creation_input_tokens input_tokens_cache_read input_tokens_cache_write"


class Output(NamedTuple):
    text: str  # all of the output, or the response alone where `reasoning` is apart
    reasoning: str | None = None
    finish: str | None = None  # "stop", "length", None where the log does not say, or else why it is of no use
    model: str | None = None
    prompt_tokens: int | None = None  # as the server counted them

    @property
    def fault(self) -> str | None:
        if self.finish not in (None, "stop", "length"):
            return self.finish
        return None if self.reasoning or self.text.strip() or self.finish == "length" else FAILED


def finish_of(value: Any) -> str | None:
    """A server's finish reason, as `Output.finish` has it."""
    value = value.get("type") if isinstance(value, dict) else value  # SGLang's own API
    if is_blank(value):
        return None
    word = str(value).strip().lower()
    known = (finish for finish, words in _FINISHES.items() if word in words.split())
    return next(known, f"the unknown finish reason {value!r:.40} (write stop or length, or leave it empty)")


def prompt_tokens_of(response: dict[str, Any]) -> int | None:
    """The length of the prompt, if a server's response says it."""
    usage = usage if isinstance(usage := parsed(response.get("usage")), dict) else {}
    given = usage | {"prompt_eval_count": response.get("prompt_eval_count")}
    counts = {name: int(n) for name, n in given.items() if isinstance(n, int | float) and 0 < n < 2**31}
    parts = sum(counts.get(name, 0) for name in ("input_tokens", *_CACHED.split()))
    return counts.get("prompt_tokens") or counts.get("prompt_eval_count") or parts or None


def text_of(content: Any, *kinds: str) -> str:
    """A message's content, which is a text or a list of typed parts. `kinds` are the types to take instead of text."""
    if isinstance(content, list):
        wanted = kinds or ("text", "input_text", "output_text")
        parts = (each for each in content if isinstance(each, dict) and each.get("type") in wanted)
        return "".join(text_of(each.get(each["type"]) or each.get("text")) for each in parts)
    if isinstance(content, dict):
        raise ValueError(f"has a mapping where text is expected: {content!r:.60}")
    return "" if content is None or kinds else str(content)


def parsed(value: Any) -> Any:
    """An object, or a list of them, that was saved as text in a cell. Any other value is returned as it is."""
    if isinstance(value, str) and re.match(r"""\s*(?:\[\s*)?\{\s*["']""", value):
        for parse in (json.loads, ast.literal_eval):  # pandas writes Python's spelling
            with suppress(ValueError, SyntaxError, RecursionError, TypeError):
                return parse(value)
    return value
