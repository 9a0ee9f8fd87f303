"""The JSON of an answer, whole or in chunks."""

import secrets
import time
from typing import Any

from thinklab.budgets.completion import Outcome
from thinklab.engine.model import UNOPENED
from thinklab.server.orders import Order
from thinklab.server.worker import Update, log

Json = dict[str, Any]
_OWN_FACTS = ("finish_reason", "thinking_end", "thinking_tokens", "response_tokens", "leaked", "reopened", "derailed")


class Answer:
    """Takes the updates of one order."""

    def __init__(self, order: Order, model_name: str) -> None:
        self.id = f"{'chatcmpl' if order.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._order = order
        kind = "chat.completion" + ".chunk" * order.streams if order.is_chat else "text_completion"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model_name}
        self._last: dict[int, Update] = {}
        self._outcomes: list[Outcome] = []
        self._begun: set[int] = set()
        self._unsent_warnings: list[str] = []
        for message in order.warnings:
            self._warn(message)

    @property
    def complete(self) -> bool:
        return len(self._outcomes) == len(self._order.sequences)

    def take(self, update: Update) -> None:
        if update.outcome is None:
            return
        self._last[update.choice] = update
        self._outcomes.append(update.outcome)
        sequences = self._order.sequences
        if self.complete and self._order.has_budget and (count := sum(s.trace.unopened for s in sequences)):
            self._warn(UNOPENED.format(share=f"{count} of {len(sequences)}"))

    def whole(self) -> Json:
        choices = [self._choice(self._last[choice]) for choice in sorted(self._last)]
        return self._envelope(choices, first=True) | {"usage": self.usage()}

    def chunk(self, update: Update) -> Json:
        first = not self._begun
        chunk = self._envelope([self._choice(update)], first=first)
        return chunk | {"usage": None} if self._order.streams_usage else chunk

    def usage_chunk(self) -> Json:
        return self._envelope([], first=False) | {"usage": self.usage()}

    def usage(self) -> Json:
        prompt = sum(map(len, self._order.prompts))
        completion = sum(outcome.total_tokens for outcome in self._outcomes)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "completion_tokens_details": {"reasoning_tokens": sum(o.thinking_tokens for o in self._outcomes)},
        }

    def _warn(self, message: str) -> None:
        log.warning("%s: %s", self.id, message)
        self._unsent_warnings.append(message)

    def _envelope(self, choices: list[Json], *, first: bool) -> Json:
        order, body = self._order, self._head | {"choices": choices}
        if first and order.is_chat and order.returns_ids:
            body["prompt_token_ids"] = order.prompts[0]
        if self._unsent_warnings:
            body["warnings"], self._unsent_warnings = self._unsent_warnings, []
        return body

    def _choice(self, update: Update) -> Json:
        order, (index, piece, outcome) = self._order, update
        first = index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index}
        if order.is_chat:
            message = {"content": piece.content, "reasoning_content": piece.reasoning}
            if order.streams:
                message = {name: text for name, text in message.items() if text}
            choice["delta" if order.streams else "message"] = ({"role": "assistant"} if first else {}) | message
        else:
            choice["text"] = piece.content
        choice |= {"logprobs": None, "finish_reason": None}
        if outcome:
            choice["finish_reason"] = "stop" if outcome.finish_reason == "stop" else "length"
            facts = {name: getattr(outcome, name) for name in _OWN_FACTS}
            choice["thinklab"] = facts | {"seed": order.sequences[index].seed}
        if order.returns_ids:
            choice["token_ids"] = piece.token_ids
            if first and not order.is_chat:
                choice["prompt_token_ids"] = order.prompt_of(index)
        return choice
