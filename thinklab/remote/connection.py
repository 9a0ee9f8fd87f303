"""`connect`: a model behind a server, usable wherever a model is."""

import hashlib
import html
import os
import secrets
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from thinklab.budgets.checks import nonempty_text, optional_count, real_number, suggestion, whole_number
from thinklab.budgets.completion import Completion
from thinklab.budgets.markers import find_markers
from thinklab.budgets.request import Request, checked_seed, parse_request
from thinklab.budgets.rules import Rule
from thinklab.budgets.trace import Trace
from thinklab.chat.continuation import Continuation
from thinklab.chat.prompts import Chat, Prompt, load_chat
from thinklab.chat.template import checked_messages
from thinklab.engine.model import UNOPENED, as_batch
from thinklab.errors import BackendError, InputError, ThinklabWarning
from thinklab.remote import discovery
from thinklab.remote.chat_route import ChatRoute
from thinklab.remote.client import Client, Pool, Rejected
from thinklab.remote.discovery import ServedModel
from thinklab.remote.endpoint import Endpoint
from thinklab.remote.observed import Observer
from thinklab.remote.routes import DIALECTS, Dialect, Route
from thinklab.remote.session import RemoteSession, SeedWatch

_CONCURRENCY, _UNKNOWN_SERVER_CONCURRENCY = 64, 16


class Connection:
    """A model behind a server. Make one with `connect`."""

    def __init__(
        self, client: Client, served: ServedModel, dialect: Dialect, chat: Chat, route: Route | ChatRoute
    ) -> None:
        self.name, self.server, self.url = served.name, dialect.name, client.endpoint.address
        self.backend = dialect.name
        self.chat, self.client, self.served, self.dialect, self.route = chat, client, served, dialect, route
        self.chat_only = isinstance(route, ChatRoute)
        self.default_rule = dialect.rules[0] if self.chat_only else "operator"

    def generate(self, prompts: Any, *, seed: Any = None, **fields: Any) -> list[Completion]:
        """A completion for each prompt, with the arguments of `Model.generate`."""
        request = parse_request(fields, self.chat.sampling)
        if fields.get("rule") is None and request.rule.kind == "operator":
            request = replace(request, rule=Rule(self.default_rule))
        given = as_batch(prompts)
        seeds = list(seed) if isinstance(seed, Iterable) and not isinstance(seed, str) else [seed] * len(given)
        if len(seeds) != len(given):
            raise InputError(f"seed lists {len(seeds)} seeds for {len(given)} prompts", "seed")
        seeds = [secrets.randbits(31) if seed is None else checked_seed(seed) for seed in seeds]
        prompts = [self.chat.prompt(prompt, request) for prompt in given]
        if isinstance(self.route, ChatRoute):
            traces = self._held_by_server(self.route, given, prompts, request, seeds)
        else:
            traces = self._held_here(prompts, request, seeds)
        if (unopened := sum(t.unopened for t in traces)) and (request.thinking, request.response) != (None, None):
            warnings.warn(UNOPENED.format(share=f"{unopened} of {len(traces)}"), ThinklabWarning, stacklevel=2)
        return [trace.completion() for trace in traces]

    @contextmanager
    def session(self) -> Iterator[RemoteSession]:
        if isinstance(self.route, ChatRoute):
            raise BackendError(f"the server at {self.url} is used through chat alone, which cannot continue token ids")
        seeds = SeedWatch()
        with Pool(self.client) as pool:
            yield RemoteSession(pool, self.served.id, self.dialect, self.route, self.chat, seeds)
        seeds.conclude()

    def describe(self) -> dict[str, Any]:
        """Holds no address, so that a run goes on wherever its server comes back."""
        own = self.served.facts if self.dialect.keeps_seed else {}
        fingerprint = own.get("fingerprint") or self.served.identity
        if self.chat_only or not self.dialect.keeps_seed:  # such rows must not be mixed with any made another way
            fingerprint = hashlib.sha256(f"{fingerprint} {self.server} {self.chat_only}".encode()).hexdigest()
        return {
            "name": self.name,
            "backend": self.server,
            "requests": "chat, one for each cell" if self.chat_only else "token ids",
            "seeds_reproduce": self.dialect.keeps_seed,
            "fingerprint": fingerprint,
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

    def _held_here(self, prompts: list[Prompt], request: Request, seeds: list[int]) -> list[Trace]:
        """The server only ever samples: each output is asked for as far as its rule can next change a token."""
        traces = [Trace(self.chat.policy(prompt, request)) for prompt in prompts]
        with self.session() as session:

            def ask(place: int) -> None:
                if not (trace := traces[place]).finish:
                    wanted = trace.horizon() - len(trace.tokens)
                    pause = not trace.close and (request.response is not None or len(trace.forks) < trace.policy.waits)
                    known = prompts[place].ids, list(trace.tokens)
                    session.submit(place, Continuation(*known, wanted, request.sampling, seeds[place], pause))

            for place in range(len(traces)):
                ask(place)
            while session.pool.pending:
                for place, tokens in session.poll():
                    _take(traces[place], tokens)
                    ask(place)
        return traces

    def _held_by_server(
        self, route: ChatRoute, given: list[Any], prompts: list[Prompt], request: Request, seeds: list[int]
    ) -> list[Trace]:
        route.check(request.rule)
        if any(not isinstance(one, str) and hasattr(one[0], "__index__") for one in given):
            raise InputError("this server is used through chat alone, so a prompt cannot be token ids", "prompt")
        asked = list(zip(map(checked_messages, given), prompts, seeds, strict=True))
        answers = self.client.fetch_all(route.budgeted(messages, prompt, request, n) for messages, prompt, n in asked)
        observer = Observer(route)
        traces = [
            observer.trace(prompt, request, n, answer) for (_, prompt, n), answer in zip(asked, answers, strict=True)
        ]
        observer.seeds.conclude()
        return traces


def _take(trace: Trace, tokens: list[int]) -> None:
    start = len(trace.tokens)
    if not trace.close and trace.think(tokens):
        return  # what followed the fork was sampled without it
    if trace.close and not trace.finish:
        trace.reply(tokens[len(trace.tokens) - start :])


def connect(
    url: str,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    model: str | None = None,
    api_key: str | None = None,
    server: str | None = None,
    chat_only: bool | None = None,
    concurrency: int | None = None,
    timeout: float = 3600.0,
    retries: int = 6,
    revision: str | None = None,
    chat_template: str | None = None,
    think_start: str | None = None,
    think_end: str | None = None,
    think_truncate_prompt: str | None = None,
    think_truncate_prompt_ids: Sequence[int] | None = None,
) -> Connection:
    """Connects to `thinklab serve`, FastDeploy, vLLM, SGLang, llama.cpp or another OpenAI-compatible server.

    `tokenizer` is "demo", a folder or a hub id; by default it is looked for under the served model's name. `model`
    picks among several on the server, and `server` names its kind where that is not found out. The key is `api_key`
    or the environment's THINKLAB_API_KEY. `chat_only=True` leaves the budgets to the server, as happens by itself
    where it gives no token ids; `False` makes that an error. Each request may take `timeout` seconds, and is sent up
    to `retries` more times. The options from `revision` on are those of `load_model`.
    """
    if server is not None and (not isinstance(server, str) or server not in DIALECTS):
        raise InputError(f"unknown server {server!r}: {suggestion(server, DIALECTS)}", "server")
    if not isinstance(chat_only, bool | None):
        raise InputError(f"chat_only must be True, False or None, not {chat_only!r}", "chat_only")
    if real_number("timeout", timeout) <= 0:
        raise InputError(f"timeout must be above 0 seconds, not {timeout}", "timeout")
    concurrency = optional_count("concurrency", concurrency, 1)
    client = Client(Endpoint(url, api_key), 1, float(timeout), whole_number("retries", retries, 0))

    served = discovery.find_model(client, None if model is None else nonempty_text("model", model))
    dialect = DIALECTS[server] if server else discovery.find_dialect(served)
    served, properties = discovery.ask_llamacpp(client, served) if dialect.name == "llamacpp" else (served, {})
    files = discovery.find_files(served, tokenizer, revision)
    markers = {
        "think_start": think_start,
        "think_end": think_end,
        "think_truncate_prompt": think_truncate_prompt,
        "think_truncate_prompt_ids": think_truncate_prompt_ids,
    }
    context = discovery.find_context(served, properties, files) - dialect.reserve
    chat = load_chat(files, context, chat_template=chat_template, **markers)
    discovery.check_tokenizer(client, dialect, served, chat, files.name)
    if (own := discovery.with_server_markers(served, markers)) != markers:
        chat = replace(chat, markers=find_markers(chat.vocabulary, chat.template.source, **own))

    route: Route | ChatRoute | None = None if chat_only else discovery.find_route(client, dialect, served, chat)
    if route is None:
        route = _chat_route(client, served, dialect, chat, chat_only)
        dialect, chat = route.dialect, route.chat
    slots = properties.get("total_slots") or (_UNKNOWN_SERVER_CONCURRENCY if dialect.name == "openai" else _CONCURRENCY)
    client = replace(client, concurrency=concurrency or slots, guard=discovery.same_model_guard(served))
    return Connection(client, served, dialect, chat, route)


def _chat_route(client: Client, served: ServedModel, dialect: Dialect, chat: Chat, asked: bool | None) -> ChatRoute:
    lack = f"the server at {client.endpoint.address} does not continue token ids and give ids back"
    if asked is False:
        raise BackendError(f"{lack}, which chat_only=False demands")
    try:
        route = ChatRoute.probed(client, served.id, dialect, chat)
    except Rejected as refusal:
        raise refusal if asked else BackendError(f"{lack}, and it has no chat either: {refusal}") from None
    if asked is None:
        message = f"{lack}, so each cell is a chat request of its own, and the server holds its budget"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    return route
