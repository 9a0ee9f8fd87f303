"""`connect`: a model behind a server, usable wherever a model is."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from thinklab.budgets.checks import nonempty_text, optional_count, real_number, whole_number
from thinklab.budgets.dialect import Server
from thinklab.budgets.fields import Json
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.scores import Score
from thinklab.budgets.servers import UNKNOWN_SERVER, named_server
from thinklab.budgets.services import HOSTED, hosted
from thinklab.chat.continuation import Continuer
from thinklab.chat.files import ModelFiles
from thinklab.chat.observing import observed_chat, observed_markers
from thinklab.chat.prompts import Chat, load_chat
from thinklab.chat.tokenizer import load_vocabulary
from thinklab.errors import BackendError, InputError, ThinklabWarning
from thinklab.remote import discovery, logprob_trial
from thinklab.remote.base import Connection
from thinklab.remote.chat_route import ChatRoute
from thinklab.remote.client import Call, Client, KeyRefused, Pool, Rejected
from thinklab.remote.discovery import ServedModel
from thinklab.remote.endpoint import Endpoint
from thinklab.remote.logprob_trial import LogprobTrial
from thinklab.remote.ollama import RAW_CAVEAT, Ollama
from thinklab.remote.penalties import Penalties
from thinklab.remote.probes import as_served
from thinklab.remote.repeats import SeedWatch
from thinklab.remote.requests import HeldByClient, HeldByServer
from thinklab.remote.routes import Route
from thinklab.remote.service import ServiceConnection
from thinklab.remote.session import RemoteSession, scores_of
from thinklab.remote.tokenless import UNKNOWN_CONTEXT
from thinklab.remote.usage import USUAL_MARKERS, rough_count

_PROBING = (
    "the tokenizer {} was found under the model's name, so a few short requests now test whether the server takes "
    "token ids. For a hosted service, give budget_field= or server='hosted': that sends none, and counts from usage"
)


class TokenConnection(Connection, Continuer):
    """The server continues token ids, and thinklab holds every budget."""

    chat_only = False
    route: Route

    def __init__(self, client: Client, served: ServedModel, dialect: Server, chat: Chat, route: Route) -> None:
        super().__init__(client, served, dialect, chat)
        self.route = route
        self._penalties = Penalties(dialect, partial(discovery.applies_bias, client, dialect, served, route, chat))
        self._logprobs = LogprobTrial(self._trial_output)

    def _trial_output(self, sampling: Sampling, scored: bool) -> list[tuple[int, Score]]:
        route, ids = self.route, self.chat.vocabulary.encode(logprob_trial.TEXT)
        body = self.dialect.lifted_completion(
            route.body(ids, logprob_trial.TOKENS, self.dialect.sampling(sampling, 0), None)
        )
        body = {"model": self.served.id, **body, **(route.logprob_fields if scored else {})}

        def read(answer: Json) -> list[tuple[int, Score]]:
            generated = route.read(answer)
            scores = scores_of(generated, route, self.chat) or []
            return list(zip(generated.tokens or (), scores, strict=False))

        return self.client.fetch(Call(route.path, body, read))

    def check_request(self, request: Request) -> None:
        if request.rule.mechanism.injects and (request.thinking is not None or request.rule.always_acts):
            self._penalties.check_forks(request.sampling)
        super().check_request(request)

    def _differences(self, sampling: Sampling) -> list[str]:
        return self._penalties.differences(sampling)

    @cached_property
    def chat_route(self) -> ChatRoute:  # type: ignore[override]
        return ChatRoute.probed(self.client, self.served.id, self.dialect, self.chat)

    @contextmanager
    def session(self) -> Iterator[RemoteSession]:
        seeds = SeedWatch()
        with Pool(self.client) as pool:
            session = RemoteSession(
                pool, self.served.id, self.dialect, self.route, self.chat, seeds, self._penalties, self._logprobs
            )
            session.closes = self.close_watch()
            yield session
        self.route.conclude()
        seeds.conclude()
        session.closes.conclude()
        session.gaps.conclude()

    @contextmanager
    def requests(self, *, for_cells: bool = False) -> Iterator[HeldByClient]:
        with self.session() as session:
            yield HeldByClient(session)


class ChatConnection(Connection):
    """The server offers chat alone, and holds the budgets itself."""

    chat_only = True

    def __init__(self, client: Client, served: ServedModel, route: ChatRoute) -> None:
        super().__init__(client, served, route.dialect, route.chat)
        self.chat_route, self.default_rule = route, route.dialect.default_rule
        self._logprobs = LogprobTrial(self._trial_output)

    def _trial_output(self, sampling: Sampling, scored: bool) -> list[tuple[int, Score]]:
        """It is too short to get past the thinking."""
        route, messages = self.chat_route, [{"role": "user", "content": logprob_trial.TEXT}]
        answer = self.client.fetch(
            route.call(messages, {"max_tokens": logprob_trial.TOKENS}, sampling, 0, scored=scored)
        )
        tokens = route.output(answer, self.chat.prompt(messages, Request()).state).tokens
        return list(zip(tokens, route.scores(answer, tokens), strict=True))

    def with_chat(self, chat: Chat) -> Self:
        other = super().with_chat(chat)
        other.chat_route = replace(self.chat_route, chat=chat)
        return other

    def check_rule(self, rule: Rule) -> None:
        self.chat_route.check(rule)
        super().check_rule(rule)

    @contextmanager
    def requests(self, *, for_cells: bool = False) -> Iterator[HeldByServer]:
        with Pool(self.client) as pool:
            yield (requests := HeldByServer(pool, self.chat_route, self.close_watch(), for_cells=for_cells))
        requests.observer.conclude()


def connect(
    url: str,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    model: str | None = None,
    api_key: str | None = None,
    budget_field: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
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
    """Connects to `thinklab serve`, FastDeploy, vLLM, SGLang, llama.cpp, Ollama or any OpenAI-compatible service.

    The connection can be used wherever a model can. Hosted services and Ollama need no tokenizer: each cell is then a
    chat request, and its lengths are those that the answer reports.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000", or a service's base URL.
        tokenizer: The served model's tokenizer: "demo", a folder or a hub id. By default it is looked for under the
            served model's name.
        model: The model's name on the server, if it has several.
        api_key: The server's key. The default is the environment variable THINKLAB_API_KEY.
        budget_field: The field in which a hosted service takes its thinking budget, such as "reasoning.max_tokens". A
            dot leads into a nested object. Connecting then sends no paid request.
        extra_body: More fields for every generating request, such as {"provider": {"sort": "price"}}. A run records
            them, without any credential. A field that the sweep sets itself is refused.
        server: "thinklab", "fastdeploy", "vllm", "sglang", "llamacpp", "ollama", "openai" (any other that is to be
            probed) or "hosted" (one that is not). By default it is detected.
        chat_only: True sends each cell as a chat request, and leaves its budgets to the server. False never does. By
            default that happens only where the server cannot continue token ids. On Ollama, False sends raw text.
        concurrency: How many requests may be under way at once.
        timeout: The seconds that one request may take.
        retries: How many more times a failed request is sent.
        revision: A branch, tag or commit of the tokenizer on the hub.
        chat_template: Jinja source to use in place of the model's chat template.
        think_start: The marker that opens the thinking.
        think_end: The marker that closes the thinking.
        think_truncate_prompt: The text to inject at the budget. The default is the model's own closing, or by chat
            what the server is found to inject.
        think_truncate_prompt_ids: The same as token ids.

    Example:
        with thinklab.server.running(model) as url:
            tl.sweep(tl.connect(url), data, thinking=[0, 32], out="results/served")
    """
    named = None if server in (None, HOSTED) else named_server(server)
    if not isinstance(chat_only, bool | None):
        raise InputError(f"chat_only must be True, False or None, not {chat_only!r}", "chat_only")
    if real_number("timeout", timeout) <= 0:
        raise InputError(f"timeout must be above 0 seconds, not {timeout}", "timeout")
    concurrency = optional_count("concurrency", concurrency, 1)
    client = Client(Endpoint(url, api_key, extra_body), 1, float(timeout), whole_number("retries", retries, 0))
    model = None if model is None else nonempty_text("model", model)
    markers = {
        "think_start": think_start,
        "think_end": think_end,
        "think_truncate_prompt": think_truncate_prompt,
        "think_truncate_prompt_ids": think_truncate_prompt_ids,
    }
    files = None if tokenizer is None else ModelFiles(tokenizer, revision)
    service = partial(_service, concurrency, chat_only, files, {"chat_template": chat_template, **markers})

    if budget_field is not None or server == HOSTED:
        if named not in (None, UNKNOWN_SERVER):
            raise InputError(f"budget_field is for hosted services, and not for server={server!r}", "budget_field")
        dialect, client = hosted(budget_field), replace(client, endpoint=client.endpoint.as_base_url())
        if server == HOSTED and model:
            return service(client, ServedModel(model, {}, listed=False), dialect)
        return service(*_find_model(client, model, is_hosted=True), dialect)

    client, served = _find_model(client, model, is_hosted=False)
    if not named and served.facts.keys() & {"supported_parameters", "reasoning"}:  # as OpenRouter lists a model
        return service(client, served, hosted())
    dialect = named or discovery.find_dialect(client, served)
    path = dialect.properties_path
    served, properties = discovery.ask_properties(client, path, served) if path else (served, {})
    files = files or discovery.find_files(served, revision)
    if files and not tokenizer and dialect is UNKNOWN_SERVER and not named and client.endpoint.has_credentials:
        warnings.warn(_PROBING.format(files.name), ThinklabWarning, stacklevel=2)
    if ollama := Ollama.find(client, dialect, served):
        properties = {"default_generation_settings": {"n_ctx": (length := ollama.open_context())}}
        client, served, dialect = ollama.client, ollama.served, replace(dialect, limit_path=None)
        if ollama.lacks_template and (chat_only or not files):
            cure = "Give its Modelfile a TEMPLATE, or connect with the model's tokenizer= and without chat_only"
            raise InputError(f"{ollama.no_template()}. {cure}", "model")
    if files is None:
        if chat_only is False or (dialect.routes and dialect is not UNKNOWN_SERVER):
            raise discovery.no_tokenizer(served)
        if dialect is UNKNOWN_SERVER:
            endpoint = client.endpoint if served.listed else client.endpoint.as_base_url()
            return service(replace(client, endpoint=endpoint), served, hosted())
        spoken = dialect if ollama else dialect.fallback or dialect
        tokenless = service(client, served, spoken, length if ollama else UNKNOWN_CONTEXT)
        tokenless.ollama = ollama
        return tokenless

    client.endpoint.extra_body.check_with_tokenizer()
    context = discovery.find_context(served, properties, files) - dialect.reserve
    chat = load_chat(files, context, chat_template=chat_template, **markers)
    discovery.check_tokenizer(client, dialect, served, chat, files.name)
    if limit := discovery.find_limit(client, dialect, served):
        chat = replace(chat, context=min(context, limit - dialect.reserve))
    if (own := discovery.with_server_markers(served, markers)) != markers:
        chat = chat.with_markers(**own)

    slots = concurrency or properties.get("total_slots") or dialect.concurrency
    guarded = replace(client, concurrency=slots, guard=discovery.same_model_guard(served))
    route = None if chat_only else discovery.find_route(client, dialect, served, chat)
    if ollama and (chat_only is False or ollama.lacks_template):
        route, dialect = ollama.raw_route(chat.vocabulary), replace(dialect, caveat=RAW_CAVEAT)

    def connected(spoken: Server) -> Connection:
        if route:
            return TokenConnection(guarded, served, spoken, chat, route)
        return ChatConnection(guarded, served, replace(by_chat, dialect=spoken))

    if route:
        client.endpoint.extra_body.check_with_forks()
        chat = observed_markers(connected(dialect))
    elif (probed := _chat_route(client, served, dialect, chat, chat_only)) is None:
        return service(client, served, hosted())
    else:
        by_chat, dialect = probed, probed.dialect
        if not by_chat.splits:  # a parser would take the markers out
            by_chat = replace(by_chat, chat=observed_markers(connected(dialect)))
    connection = _without_default_budget(connected, dialect)
    connection.unlisted_context = context - chat.context
    if route:
        return connection.with_chat(observed_chat(connection))
    connection.ollama = ollama
    chat, connection.unkept = as_served(client, connection.chat_route)
    return connection.with_chat(chat)


def _find_model(client: Client, model: str | None, *, is_hosted: bool) -> tuple[Client, ServedModel]:
    """Anthropic's list of models has refused the bearer keys that its chat takes."""
    try:
        return discovery.find_model(client, model)
    except KeyRefused as refused:
        if not client.endpoint.has_credentials:
            raise
        if is_hosted and model:
            return client, ServedModel(model, {}, listed=False)
        cure = "If a service refuses it only for its list of models, give server='hosted' and model= (--served-model)"
        raise KeyRefused(f"{refused}. {cure}") from None


def _service(
    concurrency: int | None,
    chat_only: bool | None,
    files: ModelFiles | None,
    options: Json,
    client: Client,
    served: ServedModel,
    dialect: Server,
    context: int = UNKNOWN_CONTEXT,
) -> ServiceConnection:
    """A tokenizer then serves only to split the total where the service does not."""
    start, end = options.pop("think_start"), options.pop("think_end")
    unusable = [name for name, value in options.items() if value is not None] + ["chat_only=False"] * (
        chat_only is False
    )
    if unusable:
        raise InputError(
            f"{unusable[0]} cannot apply, since {dialect.title} is used by chat here, with its own template. If it is "
            "a server of your own, give tokenizer= and no budget_field",
            unusable[0].partition("=")[0],
        )
    if (start is None) != (end is None):
        raise InputError("give both think_start and think_end, to split the service's text at them", "think_end")
    markers = [(nonempty_text("think_start", start), nonempty_text("think_end", end))] if end else USUAL_MARKERS
    vocabulary = load_vocabulary(files) if files else None
    count = (lambda text: len(vocabulary.encode(text))) if vocabulary else rough_count
    client = replace(client, concurrency=concurrency or dialect.concurrency)
    return ServiceConnection(client, served, dialect, context, markers, count)


def _without_default_budget(connected: Callable[[Server], Connection], dialect: Server) -> Connection:
    """It is lifted only where it shows, since any budget also changes what an EOS in the thinking does."""
    connection, default = connected(dialect), dialect.default_budget
    if default and discovery.closes_at(connection, default.share):
        connection = connected(replace(dialect, lifts_budget=True))
        if discovery.closes_at(connection, default.share):
            cure = "Update the server" if connection.chat_only else "Connect with chat_only=True"
            raise BackendError(
                f"{dialect.title} closes this model's thinking at {default.share:.0%} of each request's max_tokens, "
                f"and {default.field} did not lift that, so no cell would be what it says. {cure}"
            )
    return connection


def _chat_route(
    client: Client, served: ServedModel, dialect: Server, chat: Chat, asked: bool | None
) -> ChatRoute | None:
    """None for a service that refuses even OpenAI's ordinary fields, such as max_tokens or temperature."""
    lack = f"the server at {client.endpoint.address} does not continue token ids and give ids back"
    if asked is False:
        raise BackendError(f"{lack}, which chat_only=False demands")
    try:
        route = ChatRoute.probed(client, served.id, dialect, chat)
    except Rejected as refusal:
        if dialect is UNKNOWN_SERVER and re.search("max_completion_tokens|temperature|top_p|penalty", refusal.reason):
            return None
        raise refusal if asked else BackendError(f"{lack}, and it has no chat either: {refusal}") from None
    if asked is None:
        message = f"{lack}, so each cell is a chat request of its own, and the server holds its budget"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    return route
