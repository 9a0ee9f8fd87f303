"""Reads a chat answer without a tokenizer: its texts, and its counts from `usage`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thinklab.budgets.fields import Json
from thinklab.budgets.quoted import used_at
from thinklab.errors import BackendError
from thinklab.remote.chat_apis import check_empty, is_filtered
from thinklab.remote.client import Failed, Garbled
from thinklab.remote.logprobs import Entry, chat_entries
from thinklab.remote.routes import LOOPED, finished_by_stop, first_choice

Pair = tuple[str, str]
USUAL_MARKERS: tuple[Pair, ...] = (("<think>", "</think>"), ("<thought>", "</thought>"))
# Services pass on their own words for why an output ended. Each that is not understood is paid for again.
_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "eos_token": "stop",
    "max_tokens": "length",
    "model_length": "length",
}
_LIKE_A_TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?[\u00c0-\u052f]{1,3}|\d{1,2}| ?[!-/:-@\[-`{-~]{1,2}|\s+|.", re.DOTALL)


class Said(NamedTuple):
    """An answer, with the thinking apart from the response."""

    thinking: str  # empty where it is hidden, and with some services only a summary
    reply: str
    stopped: bool
    filtered: bool
    leaked: bool
    total: int  # the billed output tokens
    counted_thinking: int | None  # None where the service gives no split
    entries: Sequence[Entry] = ()  # its log-probabilities
    prompt_tokens: int | None = None


class Split(NamedTuple):
    thinking: int
    response: int
    estimated: bool = False


def rough_count(text: str) -> int:
    """About as many tokens as a usual tokenizer makes of a text."""
    return len(_LIKE_A_TOKEN.findall(text))


def read_said(answer: Any, markers: Sequence[Pair]) -> Said:
    answer = _joined(answer) if isinstance(answer, list) else answer
    choice, usage = first_choice(answer), answer.get("usage") or {}
    message, reason = choice.get("message") or {}, str(choice["finish_reason"]).lower()
    filtered = is_filtered(choice)
    stopped = not filtered and finished_by_stop(_REASONS.get(reason, reason))
    thinking, reply = _texts(message)
    if reason == LOOPED and not usage.get("completion_tokens"):
        usage = {"completion_tokens": rough_count(thinking + reply)}
    total, counted = _counts(usage, said=bool(thinking or reply))
    if not (thinking or reply or filtered or reason == LOOPED):
        check_empty(message, total, stopped=stopped)
    leaked = False
    for opener, closer in markers:
        closes, opens = used_at(reply, closer), reply.lstrip().startswith(opener)
        if closes or opens:
            inside = reply[: closes[0]] if closes else reply
            leaked = len(closes) > 1 or (bool(thinking) and bool(closes) and not opens and bool(inside.strip()))
            thinking = thinking or inside.lstrip().removeprefix(opener)
            reply = reply[closes[-1] + len(closer) :] if closes else ""
            break
    # Some gateways report 0 whatever the model did.
    counted = None if counted == 0 and thinking.strip() else counted
    entries, prompt = chat_entries(choice), usage.get("prompt_tokens")
    return Said(thinking.strip(), reply.lstrip(), stopped, filtered, leaked, total, counted, entries, prompt)


def split(said: Said, count: Callable[[str], int], *, surely_thinks: bool) -> Split:
    """The service's own split of the total. Failing that, one by the lengths of the texts."""
    total = max(said.total, bool(said.thinking) + bool(said.reply))
    if said.counted_thinking is not None:
        thinking, estimated = said.counted_thinking, False
    elif not said.reply:
        thinking, estimated = total * bool(said.thinking or not said.stopped), False
    elif said.thinking:
        thought, replied = count(said.thinking), count(said.reply)
        shown_whole = not _much_more(total, thought + replied)
        thinking, estimated = round(total * thought / (thought + replied)) if shown_whole else total - replied, True
    else:
        estimated = surely_thinks or _much_more(total, count(said.reply))
        thinking = (total - count(said.reply)) * estimated
    thinking = max(min(thinking, total - bool(said.reply)), bool(said.thinking))
    return Split(thinking, total - thinking, estimated)


def _much_more(counted: int, shown: int) -> bool:
    """More than two tokenizers would differ by."""
    return counted > 1.5 * shown + 16


def _texts(message: Json) -> Pair:
    thinking = message.get("reasoning_content") or message.get("reasoning") or ""
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):  # parts, of which a thinking one holds parts again
        thinking += "".join(_text(part.get("thinking")) for part in content)
    if not isinstance(thinking, str):
        raise Garbled("its message is not text")
    return _storable(thinking), _storable(_text(content))


def _text(parts: Any) -> str:
    return parts if isinstance(parts, str) else "".join(part.get("text", "") for part in parts or ())


def _storable(text: str) -> str:
    """JSON can carry half of a surrogate pair."""
    return text.encode(errors="replace").decode()


def _counts(usage: Json, *, said: bool) -> tuple[int, int | None]:
    """All output tokens, and the reasoning ones. Gemini and xAI leave those out of `completion_tokens`."""
    prompt, completion, whole = (usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", usage.get("reasoning_tokens"))
    if not all(
        count is None or (type(count) is int and count >= 0) for count in (prompt, completion, whole, reasoning)
    ):
        raise BackendError("the service's usage holds something other than numbers of tokens")
    completion = completion or 0
    apart = max(whole - prompt - completion, 0) if prompt is not None and whole else 0
    if not apart and (reasoning or 0) > completion and not whole:
        apart = reasoning
    if said and not completion + apart:  # not sent again, since that would be billed again
        raise BackendError(
            "the service's answer has no token counts in `usage`, so its length is unknown: connect with tokenizer= "
            "and without budget_field"
        )
    return completion + apart, reasoning or apart or reasoning


def _joined(events: list[Json]) -> Json:
    """A stream as the answer that it adds up to."""
    choices = [event["choices"][0] for event in events if event.get("choices")]
    if error := next(filter(None, (each.get("error") for each in (*events, *choices))), None):
        raise Failed(f"its stream broke off with {error}")
    parts = [_texts(choice.get("delta") or {}) for choice in choices]
    message = {"reasoning": "".join(part[0] for part in parts), "content": "".join(part[1] for part in parts) or None}
    last = next((choice for choice in reversed(choices) if choice.get("finish_reason")), {"finish_reason": None})
    usage = next(filter(None, (event.get("usage") for event in reversed(events))), None)
    found = [choice.get("logprobs") or {} for choice in choices]
    listed = [entry for each in found for name in ("reasoning_content", "content") for entry in each.get(name) or ()]
    return {"choices": [last | {"message": message, "logprobs": {"content": listed}}], "usage": usage}
