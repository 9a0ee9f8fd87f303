"""The JSON of an answer, whole or in chunks."""

import secrets
import time
from typing import Any

from thinklab.budgets.completion import Outcome
from thinklab.chat.model import UNOPENED
from thinklab.server.logprobs import Logprobs
from thinklab.server.parsing import ParsedRequest
from thinklab.server.worker import Update, log

Json = dict[str, Any]
_OWN_FACTS = (
    "finish_reason",
    "thinking_end",
    "thinking_tokens",
    "response_tokens",
    "leaked",
    "reopened",
    "derailed",
    "looped",
    "probe_tokens",
)


class Answer:
    """Takes the updates of one request."""

    def __init__(self, parsed: ParsedRequest, model_name: str) -> None:
        self.id = f"{'chatcmpl' if parsed.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._parsed = parsed
        kind = "chat.completion" + ".chunk" * parsed.streams if parsed.is_chat else "text_completion"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model_name}
        self._last: dict[int, Update] = {}
        self._outcomes: list[Outcome] = []
        self._streamed = 0  # tokens
        self._begun: set[int] = set()
        self._logprobs = [Logprobs(sequence.trace.policy.vocabulary) for sequence in parsed.sequences]
        self._unsent_warnings: list[str] = []
        for message in parsed.warnings:
            self._warn(message)

    @property
    def complete(self) -> bool:
        return len(self._outcomes) == len(self._parsed.sequences)

    def take(self, update: Update) -> None:
        self._streamed += len(update.piece.token_ids)
        if update.outcome is None:
            return
        self._last[update.choice] = update
        self._outcomes.append(update.outcome)
        sequences = self._parsed.sequences
        if self.complete and self._parsed.has_budget and (count := sum(s.trace.unopened for s in sequences)):
            self._warn(UNOPENED.format(share=f"{count} of {len(sequences)}"))

    def whole(self) -> Json:
        choices = [self._choice(self._last[choice]) for choice in sorted(self._last)]
        return self._envelope(choices, first=True) | {"usage": self.usage()}

    def chunk(self, update: Update) -> Json:
        first = not self._begun
        chunk = self._envelope([self._choice(update)], first=first)
        if self._parsed.counts_in_chunks:
            return chunk | {"usage": self._counts(self._streamed)}
        return chunk | {"usage": None} if self._parsed.streams_usage else chunk

    def usage_chunk(self) -> Json:
        return self._envelope([], first=False) | {"usage": self.usage()}

    def usage(self) -> Json:
        details = {"reasoning_tokens": sum(outcome.thinking_tokens for outcome in self._outcomes)}
        return self._counts(sum(o.total_tokens for o in self._outcomes)) | {"completion_tokens_details": details}

    def _counts(self, completion: int) -> Json:
        prompt = sum(map(len, self._parsed.prompts))
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _warn(self, message: str) -> None:
        log.warning("%s: %s", self.id, message)
        self._unsent_warnings.append(message)

    def _envelope(self, choices: list[Json], *, first: bool) -> Json:
        parsed, body = self._parsed, self._head | {"choices": choices}
        if first and parsed.is_chat and parsed.returns_ids:
            body["prompt_token_ids"] = parsed.prompts[0]
        if self._unsent_warnings:
            body["warnings"], self._unsent_warnings = self._unsent_warnings, []
        return body

    def _choice(self, update: Update) -> Json:
        parsed, (index, piece, outcome) = self._parsed, update
        first = index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index}
        if parsed.is_chat:
            message = {"content": piece.content, "reasoning_content": piece.reasoning}
            if parsed.streams:
                message = {name: text for name, text in message.items() if text}
            choice["delta" if parsed.streams else "message"] = ({"role": "assistant"} if first else {}) | message
        else:
            choice["text"] = piece.content
        choice |= {"logprobs": None, "finish_reason": None}
        if parsed.returns_logprobs:
            logprobs = self._logprobs[index]
            choice["logprobs"] = logprobs.of_chat(piece) if parsed.is_chat else logprobs.of_completion(piece)
        if outcome:
            choice["finish_reason"] = "stop" if outcome.finish_reason == "stop" else "length"
            facts = {name: getattr(outcome, name) for name in _OWN_FACTS}
            choice["thinklab"] = facts | {"seed": parsed.sequences[index].seed}
        if parsed.returns_ids:
            choice["token_ids"] = piece.token_ids
            holder: Any = choice.get("delta", choice.get("message", choice))  # where FastDeploy has them
            holder["completion_token_ids"] = piece.token_ids
            if first:
                holder["prompt_token_ids"] = parsed.prompt_of(index)
        return choice
