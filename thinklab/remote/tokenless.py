"""What stands in for a model's tokenizer, template and tokens, where a service gives only texts and counts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer, models

from thinklab.budgets.completion import NO_ID, Outcome
from thinklab.budgets.loops import text_ends_in_loop
from thinklab.budgets.markers import PromptState
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Request, Sampling
from thinklab.budgets.scores import UNSCORED, Score
from thinklab.budgets.trace import Trace
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.chat.prompts import Chat, Prompt
from thinklab.chat.template import ChatTemplate, checked_messages
from thinklab.errors import InputError
from thinklab.remote.logprobs import in_order, spans
from thinklab.remote.usage import Said, Split

UNKNOWN_CONTEXT = 2**31 - 1


@dataclass(frozen=True)
class AskedSampling(Sampling):
    """Knows which settings the user gave. The others are left to the service, which may refuse to be told them."""

    temperature: float = 1.0
    asked: frozenset[str] = frozenset()

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name in self.asked}

    def override(self, temperature: Any = None, top_k: Any = None, top_p: Any = None, **extras: Any) -> Sampling:
        merged: Any = super().override(temperature, top_k, top_p, **extras)
        given = {"temperature": 0 if top_p == 0 else temperature, "top_k": top_k, "top_p": top_p or None, **extras}
        return replace(merged, asked=self.asked | {name for name, value in given.items() if value is not None})


class _UnseenTemplate(ChatTemplate):
    def render(self, *_: Any, **__: Any) -> str:
        return ""


class TokenlessChat(Chat):
    """The service applies the template, so a prompt has no tokens here, and no rule has a hold on an output."""

    @classmethod
    def of(cls, context: int) -> "TokenlessChat":
        return cls(Vocabulary(Tokenizer(models.BPE())), _UnseenTemplate("", {}), None, (), AskedSampling(), context, 0)

    def prompt(self, prompt: Any, request: Request) -> Prompt:
        if not isinstance(prompt, str) and any(hasattr(item, "__index__") for item in prompt):
            raise InputError("this server is used through chat alone, so a prompt cannot be token ids", "prompt")
        checked_messages(prompt)
        return Prompt([], PromptState())

    def policy(self, prompt: Prompt, request: Request) -> Policy:
        limits = [request.max_tokens or DEFAULT_MAX_TOKENS, request.context or self.context]
        cut = request.thinking if request.rule.mechanism.cuts_output else None
        cap = None if request.rule.thinks else request.response
        return Policy(self.vocabulary, None, (), min(each for each in (*limits, cut, cap) if each is not None))

    def describe(self) -> dict[str, Any]:
        return {"context": None if self.context == UNKNOWN_CONTEXT else self.context}


def counted_scores(said: Said, split: Split) -> list[Score] | None:
    """One for each billed token. None unless the answer's log-probabilities cover its thinking."""
    entries, total = said.entries, split.thinking + split.response
    if entries and (whole := in_order(entries, total, stopped=said.stopped)):
        return whole[:total]
    data, thinking = [entry.data for entry in entries], said.thinking.encode()
    at = b"".join(data).find(thinking)
    if not entries or at < 0 or len(entries) > total or (split.thinking and not thinking):
        return None
    # A parser has left out the markers, so the places are a few tokens off. The response's begin at the close.
    count, scores = sum(start < at + len(thinking) for start, _ in spans(data)), [entry.score for entry in entries]
    scores[count:count] = [UNSCORED] * min(split.thinking - count, total - len(scores))
    return scores + [UNSCORED] * (total - len(scores))


class _Texts(Vocabulary):
    """Spells one output. The thinking and the response each lie whole in the place of their first token."""

    def __init__(self, said: Said, split: Split) -> None:
        self._parts = (said.thinking, split.thinking), (said.reply, split.response)

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        return [piece for text, count in self._parts for piece in [text.encode(), *[b""] * count][:count]]


class CountedTrace(Trace):
    """A finished output of which only texts and counts are known."""

    def __init__(self, policy: Policy, said: Said, split: Split, end: str, finish: str, facts: dict[str, str]) -> None:
        super().__init__(replace(policy, vocabulary=_Texts(said, split)))
        self.tokens, self.finish, self.facts = [NO_ID] * (split.thinking + split.response), finish, facts
        self._said, self._split, self._end = said, split, end

    def outcome(self) -> Outcome:
        thinking, response, _ = self._split
        return Outcome(
            thinking_tokens=thinking,
            response_tokens=response,
            total_tokens=thinking + response,
            thinking_end=self._end,
            finish_reason=self.finish or "length",
            reply=self._said.reply,
            leaked=self._said.leaked,
            reopened=False,
            close_at=thinking,
            reply_at=thinking,
            injected=(),
            eos_id=None,
            looped=text_ends_in_loop(self._said.thinking) or text_ends_in_loop(self._said.reply),
            prompt_tokens=self._said.prompt_tokens,
        )
