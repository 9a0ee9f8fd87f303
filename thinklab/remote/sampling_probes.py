"""Finds out whether a server applies top_k, min_p and the penalties. Some take the field, and do nothing with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from thinklab.budgets.dialect import PENALTIES, Server
from thinklab.budgets.request import Sampling
from thinklab.errors import BackendError
from thinklab.remote.chat_apis import CHAT_APIS
from thinklab.remote.client import Client
from thinklab.remote.findings import Finding

_QUESTIONS = (
    "Ann has 11 cups, buys 11 cups and buys 11 cups. How many cups has Ann?",  # its answer must repeat tokens
    "Name some things that a cup can hold.",  # a model is unsure here, so that a mild penalty shows
)
_STRONG, _USUAL_LIMIT = 100.0, 2.0
_TOKENS = 32


@dataclass(frozen=True)
class SamplingProbes:
    client: Client
    model: str
    dialect: Server

    def finding(self, name: str) -> Finding:
        if name == "top_k":
            return self._top_k()
        if self.dialect.names.get(name, name) not in self.dialect.neutral:
            return Finding(name, "not offered")
        plain = self._text(Sampling())
        for strength in (_STRONG, _USUAL_LIMIT):
            changes: Any = {name: strength} if name in PENALTIES else {"temperature": strength, "top_k": 3}
            if not isinstance(changed := self._text(Sampling(**changes)), BackendError):
                break
        # However hot, sampling is greedy if min_p leaves only the likeliest token.
        filtered = plain if name in PENALTIES else self._text(replace(Sampling(**changes), min_p=1.0))
        if refusal := next((each for each in (plain, changed, filtered) if isinstance(each, BackendError)), None):
            return Finding(name, "inconclusive", detail=str(refusal))
        if self._text(Sampling()) != plain:
            return Finding(name, "inconclusive", detail="the server's greedy outputs do not repeat")
        if changed != plain:
            return Finding(name, "applied" if filtered == plain else "ignored")
        if name in PENALTIES and strength == _STRONG:  # no output of this length can do without repeating a token
            return Finding(name, "ignored")
        return Finding(name, "inconclusive", detail="the strongest setting that the server takes changed no token")

    def _top_k(self) -> Finding:
        """However hot, the first token is one of the top k. A tie or rounding may let in one or two more."""
        hot = Sampling(temperature=_STRONG, top_k=2)
        if isinstance(firsts := self._text(hot, _QUESTIONS[:1] * 10, 1), BackendError):
            return Finding("top_k", "inconclusive", detail=str(firsts))
        return Finding("top_k", "ignored" if len(set(firsts)) > 4 else "applied")

    def _text(self, sampling: Sampling, questions: Sequence[str] = _QUESTIONS, max_tokens: int = _TOKENS) -> Any:
        fields = {"model": self.model, "max_tokens": max_tokens}
        bodies = (
            fields | self.dialect.sampling(sampling, seed) | {"messages": [{"role": "user", "content": question}]}
            for seed, question in enumerate(questions)
        )
        calls = (CHAT_APIS[self.dialect.chat_api](body, _texts) for body in bodies)
        try:
            return replace(self.client, retries=0, concurrency=1).fetch_all(calls)
        except BackendError as failure:  # such strong settings can make text on which a server's parser fails
            return failure


def _texts(answer: Any) -> tuple[Any, ...]:
    return tuple(map(answer["choices"][0]["message"].get, ("reasoning_content", "reasoning", "content")))
