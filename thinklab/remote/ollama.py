"""What Ollama's own API offers: its model's context, the prompts that its template makes, and raw text to continue."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from thinklab.budgets.checks import whole_number
from thinklab.budgets.dialect import Server
from thinklab.budgets.fields import Json, nested
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Request
from thinklab.budgets.rules import Rule
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.errors import InputError, ThinklabWarning
from thinklab.remote import discovery
from thinklab.remote.chat_apis import CHAT_APIS, OLLAMA_FIXED, OLLAMA_OPTIONS, ollama_answer
from thinklab.remote.client import Call, Client, Rejected
from thinklab.remote.discovery import ServedModel
from thinklab.remote.extra_body import refusal
from thinklab.remote.logprobs import Entry, by_text, entries_of
from thinklab.remote.routes import Generated, Route, finished_by_stop

_QUESTION = "What is 1 + 1?"
_CHARACTER = 4  # tokens, at most. Ollama holds back a character until it is whole.
_CONTEXT_STEP = 4096
RAW_CAVEAT = "Ollama takes no token ids, so each fork was sent as text, which Ollama split into tokens again"


@dataclass
class _Context:
    """Asks for the context that the requests need. It never shrinks, since each change loads the model again."""

    size: int
    most: int
    template_bytes: int

    def added_to(self, body: Json) -> Json:
        if "options" not in body:
            return body
        prompt = json.dumps(body.get("messages") or body["prompt"], ensure_ascii=False).encode(errors="replace")
        needed = self.template_bytes + len(prompt) + body["options"]["num_predict"]  # a token has a byte at least
        if needed > self.size:
            self.size = min(math.ceil(needed / _CONTEXT_STEP) * _CONTEXT_STEP, self.most)
        return body | {"options": body["options"] | {"num_ctx": self.size}}


@dataclass
class Ollama:
    client: Client
    dialect: Server
    served: ServedModel
    info: Json  # the metadata of the GGUF file
    _prompts: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def find(cls, client: Client, dialect: Server, served: ServedModel) -> "Ollama | None":
        """None for another server, and behind a gateway that hides these routes."""
        shown = dialect.show_path and client.fetch(Call(dialect.show_path, {"model": served.id}, optional=True))
        if not isinstance(shown, dict):
            return None
        for name in client.endpoint.extra_body.fields.keys() & OLLAMA_OPTIONS:
            raise refusal(name, f"Ollama reads it only inside its options, as in {{'options': {{{name!r}: ...}}}}")
        tags = (each for each in discovery.look(client, "/api/tags").get("models", ()) if each["model"] == served.id)
        served = served._replace(facts=served.facts | {"digest": next((each["digest"] for each in tags), None)})
        return cls(client, dialect, served, shown.get("model_info") or {})

    def open_context(self) -> int:
        """The longest context that a request may have. From here on, `client` asks Ollama for as much as is needed."""
        own = self.info.get(f"{self.info.get('general.architecture')}.context_length") or DEFAULT_MAX_TOKENS
        if (given := self.client.endpoint.extra_body.flat.get("options.num_ctx")) is not None:
            return min(own, whole_number("num_ctx", given, 1))
        template = self._prompt({}) or ""  # this loads the model, with Ollama's default context
        loaded = min(own, discovery.find_limit(self.client, self.dialect, self.served) or _CONTEXT_STEP)
        self.client = replace(self.client, prepare=_Context(loaded, own, len(template.encode())).added_to)
        return own

    @property
    def lacks_template(self) -> bool:
        """As after `ollama create` from a GGUF file whose template it does not recognise."""
        return (self._prompt({}) or "").strip() == _QUESTION

    def no_template(self) -> str:
        return f"Ollama has no chat template for {self.served.name}, and would send it each question bare"

    def check_rule(self, rule: Rule) -> None:
        levels = [rule.at(setting).wording(None).level for setting in rule.settings]
        for at, level in enumerate(levels):
            self._check_level(level)
            if same := [other for other in levels[:at] if self._all_same(level, other)]:
                raise InputError(f"Ollama makes the same prompt of {same[0]} and {level}: keep one of them", "rule")

    def check_request(self, request: Request) -> None:
        self._check_level(request.level)
        if not request.rule.thinks and self._all_same({}, self.dialect.off_fields):
            raise InputError(
                f"Ollama's template for {self.served.name} has no switch for the thinking, so the off rule would "
                f"change nothing{self.dialect.for_other_rules}",
                "rule",
            )

    def _check_level(self, level: Mapping[str, Any]) -> None:
        for name, value in level.items():
            others = (
                ({}, self.dialect.off_fields) if value in (True, False, "none") else ({name: "low"}, {name: "high"})
            )
            if self._all_same({name: value}, *others):
                raise InputError(
                    f"{name}={value!r} changes nothing in the prompt of {self.served.name}. Ollama takes a level as "
                    "reasoning_effort or think, but only some models' templates read it, such as gpt-oss's",
                    name,
                )

    def _all_same(self, *requests: Mapping[str, Any]) -> bool:
        prompts = set(map(self._prompt, requests))
        return len(prompts) == 1 and None not in prompts

    def _prompt(self, fields: Mapping[str, Any]) -> str | None:
        """What the template makes of a request with these fields. None for a version that does not show that."""
        if (key := repr(fields)) not in self._prompts:
            messages = [{"role": "user", "content": _QUESTION}]
            body = {"model": self.served.id, "messages": messages, "max_tokens": 1, "_debug_render_only": True}
            call = CHAT_APIS[self.dialect.chat_api](body | nested(fields), lambda answer: answer.get("_debug_info", {}))
            answer = self.client.fetch(call._replace(optional=bool(fields)))
            if isinstance(answer, Rejected):
                raise InputError(f"Ollama refuses {dict(fields)}: {answer.reason}", next(iter(fields)))
            self._prompts[key] = answer.get("rendered_template")
        return self._prompts[key]

    def raw_route(self, vocabulary: Vocabulary) -> Route:
        body = {"model": self.served.id, "prompt": "1", "raw": True, "options": {"num_predict": 1}, **OLLAMA_FIXED}
        answer = self.client.fetch(Call("/api/generate", body, ollama_answer))
        adds_bos = answer["prompt_eval_count"] > len(vocabulary.encode("1"))
        text = _RawText(vocabulary, self.info.get("tokenizer.ggml.bos_token_id") if adds_bos else None)
        return Route(
            "/api/generate", text.body, text.read, spare=_CHARACTER - 1, conclude=text.conclude, logprob_fields={}
        )


@dataclass
class _RawText:
    """Token ids as text and back. The ids of an answer are read from its log-probabilities, which spell each token."""

    vocabulary: Vocabulary
    bos: int | None  # if Ollama puts it in front by itself
    requests: int = 0
    other_prompts: int = 0
    other_outputs: int = 0

    def body(self, ids: list[int], max_tokens: int, sampling: Json, _pause: Any) -> Json:
        ids = ids[1:] if ids[0] == self.bos else ids
        text = b"".join(self.vocabulary.pieces(ids)).decode(errors="ignore")  # JSON cannot carry half a character
        self.requests += 1
        self.other_prompts += self.vocabulary.encode(text) != ids
        options = {**sampling, "num_predict": max_tokens, "stop": []}
        # Without think=False, Ollama would take the markers out of the text.
        return {"prompt": text, "raw": True, "think": False, "logprobs": True, "options": options, **OLLAMA_FIXED}

    def read(self, events: Any) -> Generated:
        answer = ollama_answer(events)
        text, stopped = answer["response"], finished_by_stop(answer["done_reason"])
        entries = entries_of(answer.get("logprobs"))
        pieces = [entry.data for entry in entries]
        if b"".join(pieces) == text.encode() and all(piece in self._ids for piece in pieces):
            return Generated([self._ids[piece] for piece in pieces], stopped, entries=entries)
        self.other_outputs += 1
        tokens = list(self.vocabulary.encode_fragment(text))
        scores = by_text(entries, self.vocabulary.pieces(tokens), [text])
        return Generated(tokens, stopped, entries=list(map(Entry, scores)))

    def conclude(self) -> None:
        if self.other_prompts or self.other_outputs:
            message = (
                f"Ollama works on text. In {self.other_prompts:,} of {self.requests:,} requests the prompt became "
                f"other tokens than it was made of, and {self.other_outputs:,} answers had to be tokenised again. "
                "The rows show what Ollama does with those texts, which a server that takes token ids may not repeat"
            )
            warnings.warn(message, ThinklabWarning, stacklevel=2)
        self.requests = self.other_prompts = self.other_outputs = 0

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        """Where a byte has both a fallback token and an ordinary one, the ordinary one comes later, and wins."""
        tokens = range(len(self.vocabulary))
        return dict(zip(self.vocabulary.pieces(tokens), tokens, strict=True))
