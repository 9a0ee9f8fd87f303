"""What all connections share, whether they send token ids or chat requests."""

import hashlib
import html
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from thinklab.budgets.completion import Completion
from thinklab.budgets.dialect import PENALTIES, Server
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.chat.model import BY_CHAT, LanguageModel, Requests
from thinklab.chat.prompts import Chat
from thinklab.errors import InputError, ThinklabWarning
from thinklab.remote.chat_route import ChatRoute
from thinklab.remote.client import Client
from thinklab.remote.closes import CloseWatch
from thinklab.remote.discovery import ServedModel, closes_at
from thinklab.remote.findings import Finding
from thinklab.remote.logprob_trial import LogprobTrial
from thinklab.remote.ollama import Ollama
from thinklab.remote.routes import Route
from thinklab.remote.sampling_probes import SamplingProbes


class Connection(LanguageModel):
    """A model behind a server. `tl.connect` makes one."""

    is_remote = True
    chat_only: bool
    chat_route: ChatRoute
    _logprobs: LogprobTrial
    route: Route | None = None  # for token ids
    unlisted_context = 0  # tokens of the listed context that the server turned out not to have
    unkept: str | None = None  # why it cannot hold the budget of its own rule, where it has to
    ollama: Ollama | None = None  # if its template makes the prompts

    def __init__(self, client: Client, served: ServedModel, dialect: Server, chat: Chat) -> None:
        self.name, self.server, self.url = served.name, dialect.name, client.endpoint.address
        self.backend = dialect.name
        if dialect.rules:
            self.default_rule = dialect.default_rule
        self.chat, self.client, self.served, self.dialect = chat, client, served, dialect
        self._findings: dict[str, Finding] = {}
        self._told: set[str] = set()

    @abstractmethod
    def requests(self, *, for_cells: bool = False) -> AbstractContextManager[Requests]: ...

    def cell_requests(self) -> AbstractContextManager[Requests]:
        return self.requests(for_cells=True)

    def generate(self, prompts: Any, *, seed: Any = None, **fields: Any) -> list[Completion]:
        """As for any model. A recommended request may hold the fields of `extra_body`."""
        return super().generate(prompts, seed=seed, **self.client.endpoint.extra_body.left_out_of(fields))

    def check_rule(self, rule: Rule) -> None:
        if self.ollama:
            self.ollama.check_rule(rule)

    def check_request(self, request: Request) -> None:
        super().check_request(request)
        if self.unkept and request.thinking is not None and request.rule.kind == self.default_rule:
            raise InputError(self.unkept, "rule")
        if self.ollama:
            self.ollama.check_request(request)
        self._check_sampling(request.sampling)
        if request.logprobs:
            self._check_logprobs(request.sampling)

    def gives_logprobs(self) -> bool:
        """Whether the server gives the log-probabilities of the tokens that it draws. It is asked once."""
        return self._logprobs.offer.lack is None

    def _why_no_logprobs(self) -> str:
        dialect = self.dialect
        settings = " ".join(filter(None, (dialect.logprobs_flag, dialect.raw_logprobs_setting)))
        cure = f". Start {dialect.title} with {settings}, and connect again" if settings else ""
        return f": {str(self._logprobs.offer.lack).rstrip('.')}{cure}"

    def _check_logprobs(self, sampling: Sampling) -> None:
        """Refuses those that are not of the model's own distribution."""
        dialect, processed = self.dialect, self._logprobs.offer.processed
        if (processed or dialect.penalises_logprobs) and (penalties := sorted(sampling.extras.keys() & PENALTIES)):
            what, cure = "the penalties", f"Leave out {penalties[0]} or logprobs=True"
        elif processed and sampling.temperature:
            what, setting = "the temperature or the filters", dialect.raw_logprobs_setting
            cure = f"Start it with {setting}, or sample" if setting else "Sample"
            cure += " with temperature=0, or leave out logprobs=True"
        else:
            return
        message = f"the log-probabilities of {dialect.title} are those after {what}, and not the model's own. {cure}"
        raise InputError(message, "logprobs")

    def close_watch(self) -> CloseWatch:
        return CloseWatch(partial(closes_at, self))

    def sampling_finding(self, name: str) -> Finding:
        """Whether the server applies top_k, min_p or a penalty. It is asked once."""
        if name not in self._findings:
            self._findings[name] = SamplingProbes(self.client, self.served.id, self.dialect).finding(name)
        return self._findings[name]

    def _check_sampling(self, sampling: Sampling) -> None:
        dialect = self.dialect
        for name in dialect.lacks(sampling):
            raise InputError(f"{dialect.title} takes no {name} in a request here: leave it out", name)
        for name in sampling.extras.keys() & dialect.may_ignore:
            if self.sampling_finding(name).verdict == "ignored":
                raise InputError(
                    f"{dialect.title} ignores {name} for {self.name}: even the strongest one changes no token. Leave "
                    "it out, or serve the model with llama.cpp",
                    name,
                )
        in_doubt = dialect.top_k_setting and sampling.temperature and sampling.top_k > 1
        if in_doubt and (found := self.sampling_finding("top_k")).verdict != "applied":
            doubt = f", or may: its test failed, as {found.detail}" if found.detail else ""
            raise InputError(
                f"{dialect.title} ignores top_k={sampling.top_k}{doubt}. Restart it after `{dialect.top_k_setting}` "
                "and connect again, or give top_k=0",
                "top_k",
            )
        for difference in self._differences(sampling):
            if difference not in self._told:
                self._told.add(difference)
                message = f"{difference}. The results hold for this server, and may differ from a local model's"
                warnings.warn(message, ThinklabWarning, stacklevel=4)

    def _differences(self, sampling: Sampling) -> list[str]:
        return list(self.dialect.differences(sampling).values())

    def describe(self) -> dict[str, Any]:
        own = self.served.facts if self.dialect.keeps_seed else {}
        fingerprint = own.get("fingerprint") or self.served.identity
        if self.chat_only or not self.dialect.keeps_seed:  # such rows must not be mixed with any made another way
            fingerprint = hashlib.sha256(f"{fingerprint} {self.server} {self.chat_only}".encode()).hexdigest()
        return {
            "name": self.name,
            "backend": self.server,
            **self.client.endpoint.describe(),
            "requests": BY_CHAT if self.chat_only else "token ids",
            "seeds_reproduce": self.dialect.keeps_seed,
            "fingerprint": fingerprint,
            **({"lifts_budget": True} if self.dialect.lifts_budget else {}),
            **({"unlisted_context": self.unlisted_context} if self.unlisted_context else {}),
            **({"deterministic": True} if own.get("deterministic") else {}),
            "dtype": own.get("dtype") or "unknown",
            "note": ". ".join(filter(None, (own.get("note"), *self._caveats()))) or None,
        }

    def __repr__(self) -> str:
        return f"<Connection {self.name}: {', '.join(f'{name} {value}' for name, value in self._facts().items())}>"

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{html.escape(text)}</td></tr>" for name, text in self._facts().items())
        return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(self.name)}</caption>{rows}</table>'

    def _facts(self) -> dict[str, str]:
        markers = self.chat.markers
        return {
            "server": f"{self.dialect.title} at {self.url}",
            "requests": f"{'by chat' if self.chat_only else 'of token ids'} ({self.client.concurrency} at a time)",
            "context": f"{self.chat.context:,} tokens",
            "closing marker": repr(markers.end.text) if markers else "none",
        }

    def _caveats(self) -> Iterator[str]:
        if not self.dialect.keeps_seed:
            yield f"Generated by {self.dialect.title}, whose seeds may not reproduce a row"
        if self.chat_only:
            yield (
                "Chat only: each cell was a request of its own, and the server held its thinking budget. Where the "
                "server gave no token ids, lengths are those of its text, tokenised again"
            )
        yield self.dialect.caveat
