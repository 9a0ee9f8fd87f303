"""Finds out which server and model a URL leads to, and whether our tokenizer is that model's."""

import difflib
import hashlib
import json
import os
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote

from thinklab.budgets.checks import suggestion
from thinklab.budgets.dialect import Server
from thinklab.budgets.fields import Json
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Sampling
from thinklab.budgets.servers import SERVERS, UNKNOWN_SERVER
from thinklab.chat.files import ModelFiles
from thinklab.chat.model import LanguageModel
from thinklab.chat.prompts import Chat
from thinklab.chat.tokenizer import load_vocabulary
from thinklab.errors import BackendError, InputError, ThinklabWarning
from thinklab.remote.client import Call, Client, Rejected
from thinklab.remote.routes import CHAT, ROUTES, Route

MODELS = "/v1/models"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LONG_QUESTION = "Noor buys 36 hats at $87 each and 47 plums at $58 each. How many dollars does Noor pay?"
_PROBE_TEXT = "Let me think: 1234 + 56.7 = x_1, isn't it?\n\nSo \\boxed{1290.7}. 答案是四十二。 Ответ naïve"


class ServedModel(NamedTuple):
    """What a server says of its model."""

    id: str
    facts: Json
    listed: bool = True  # False where the server lists no models, and the name is the user's

    @property
    def name(self) -> str:
        """The id, without any folder of the server's machine."""
        return self.id if _HUB_ID.fullmatch(self.id) else re.split(r"[\\/]", self.id.rstrip("\\/"))[-1] or "model"

    @property
    def identity(self) -> str:
        """Changes with the model as far as the server tells, and not with its address or a restart."""
        facts, meta = self.facts, self.facts.get("meta") or {}
        known = [self.id, *map(facts.get, ("root", "fingerprint", "dtype")), *map(meta.get, ("n_params", "size"))]
        return hashlib.sha256(json.dumps(known).encode()).hexdigest()


def _models(answer: Any) -> list[ServedModel]:
    listed = answer if isinstance(answer, list) else answer["data"] or []
    return [ServedModel(str(facts["id"]), facts) for facts in listed]


def find_model(client: Client, model: str | None) -> tuple[Client, ServedModel]:
    """With the client for the base under which the models are listed, if any is."""
    refusals = []
    for endpoint in client.endpoint.readings():
        found = replace(client, endpoint=endpoint)
        if not isinstance(models := found.fetch(Call(MODELS, read=_models, optional=True, quick=True)), Rejected):
            return found, _pick(found, models, model)
        refusals.append(models)
    return client, _pick(client, refusals[0], model)


def _pick(client: Client, models: list[ServedModel] | Rejected, model: str | None) -> ServedModel:
    if isinstance(models, Rejected) or not models:
        if model is None:
            detail = f"HTTP {models.status}: {models.reason}" if isinstance(models, Rejected) else "the list is empty"
            raise BackendError(
                f"{client.endpoint.address}{client.endpoint.path(MODELS)} lists no model ({detail}): check the URL and "
                "the key, or name the model with model= (--served-model)"
            )
        return ServedModel(model, {}, listed=False)
    names = [served.id for served in models]
    if model is None and len(models) > 1:
        shown = ", ".join(names[:10]) + ", …" * (len(names) > 10)
        raise InputError(
            f"the server has {len(models)} models ({shown}): pick one with model= (--served-model)", "model"
        )
    for served in models:
        if model is None or model in (served.id, *(served.facts.get("aliases") or ())):
            return served
    for served in models:
        if served.id == f"{model}:latest":  # Ollama's default tag
            return served
        if served.id == f"models/{model}":  # as Gemini lists it
            return served._replace(id=str(model))
    close = difflib.get_close_matches(str(model), names, n=10, cutoff=0)
    raise InputError(
        f"the server has no model {model!r}: {suggestion(model, close)}"
        + ". If it is a hosted service that takes names which it does not list, give server='hosted'"
        * (len(names) > 3),
        "model",
    )


def same_model_guard(served: ServedModel) -> Call | None:
    """A call that fails where the server has come back with another model, which llama.cpp would answer with."""

    def read(answer: Any) -> None:
        if served.identity not in {other.identity for other in _models(answer)}:
            raise BackendError(
                f"the server no longer has the model {served.name} as it was: restore it, or connect anew"
            )

    return Call(MODELS, read=read) if served.listed else None


def find_dialect(client: Client, served: ServedModel) -> Server:
    owner = re.sub(r"\W", "", str(served.facts.get("owned_by")).lower())
    if owner in SERVERS:
        return SERVERS[owner]
    signed = (
        server
        for server in SERVERS.values()
        if server.signature_path and "version" in look(client, server.signature_path)
    )
    return next(signed, UNKNOWN_SERVER)


def find_limit(client: Client, dialect: Server, served: ServedModel) -> int | None:
    """The context that the server really has, where that may be less than it lists."""
    with suppress(LookupError, TypeError, ValueError):
        return (dialect.limit_path and dialect.read_limit(look(client, dialect.limit_path), served.id)) or None
    return None


def look(client: Client, path: str) -> Json:
    """A page that a server need not have, and that a gateway may refuse in any way."""
    with suppress(BackendError):
        answer = replace(client, retries=0).fetch(Call(path, optional=True, quick=True))
        return answer if isinstance(answer, dict) else {}
    return {}


def closes_at(model: LanguageModel, share: float) -> bool:
    """Whether short outputs close their thinking at this share of max_tokens. Two lengths rule out chance."""
    if model.chat.markers is None:
        return False

    def closes_there(max_tokens: int) -> bool:
        with suppress(InputError):  # the context is too small
            [output] = model.generate(_LONG_QUESTION, max_tokens=max_tokens, temperature=0, seed=0)
            return output.thinking_end == "natural" and abs(output.thinking_tokens - share * max_tokens) <= 1
        return False

    return all(map(closes_there, (20, 35)))


def ask_properties(client: Client, path: str, served: ServedModel) -> tuple[ServedModel, Json]:
    """The model's whole entry, and the server's account of its slots. A router loads a model only when asked."""
    found = client.fetch(Call(f"{path}?model={quote(served.id, safe='')}", optional=True))
    if served.listed and not served.facts.get("meta"):
        _, served = find_model(client, served.id)
    return served, found if isinstance(found, dict) else {}


def find_files(served: ServedModel, revision: str | None) -> ModelFiles | None:
    """The tokenizer that the server's names for its model lead to."""
    bare = served.name.removesuffix(".gguf").removesuffix(":latest")
    for name in dict.fromkeys(filter(None, (served.facts.get("root"), served.id, bare))):
        if isinstance(name, str) and (name == "demo" or os.path.isdir(name) or _HUB_ID.fullmatch(name)):
            with suppress(InputError):
                files = ModelFiles(name, revision)
                load_vocabulary(files)
                return files
    return None


def no_tokenizer(served: ServedModel) -> InputError:
    return InputError(
        f"no tokenizer was found under the name of the server's model, {served.name!r}: give tokenizer= (--tokenizer), "
        "the folder or hub id of the original model. Its weights are not needed. To do without one, as for a hosted "
        "service, give budget_field= or server='hosted'.",
        "tokenizer",
    )


def find_context(served: ServedModel, properties: Json, files: ModelFiles) -> int:
    config = files.json("config.json")
    lengths = (
        (properties.get("default_generation_settings") or {}).get("n_ctx"),
        (served.facts.get("meta") or {}).get("n_ctx"),
        *map(served.facts.get, ("max_model_len", "context_length")),
        *(source.get("max_position_embeddings") for source in (config, config.get("text_config") or {})),
        files.json("tokenizer_config.json").get("model_max_length"),
    )
    return next((length for length in lengths if isinstance(length, int) and 0 < length < 2**31), DEFAULT_MAX_TOKENS)


def with_server_markers(served: ServedModel, options: Json) -> Json:
    """`thinklab serve` says which markers it was started with, and those stand where the user names none."""
    facts = served.facts
    if not facts.get("think_end") or options["think_start"] is not None or options["think_end"] is not None:
        return options
    options = options | {"think_start": facts.get("think_start"), "think_end": facts["think_end"]}
    given = options["think_truncate_prompt"] is not None or options["think_truncate_prompt_ids"] is not None
    if not given and not facts.get("own_padding"):  # a model's own closing is found here as it was there
        options["think_truncate_prompt_ids"] = facts.get("injected_ids")
    return options


def find_route(client: Client, dialect: Server, served: ServedModel, chat: Chat) -> Route | None:
    """The first route that gives token ids. A server that is merely failing raises, and never passes for chat-only."""
    ids = chat.vocabulary.encode("1, 2, 3,")
    for route in (ROUTES[name] for name in dialect.routes):
        body = {"model": served.id, **route.body(ids, 2, dialect.sampling(Sampling(), 0), None)}
        answer = client.fetch(Call(route.path, body, route.read, optional=True))
        if not isinstance(answer, Rejected) and answer.tokens is not None:
            return route
    return None


def applies_bias(client: Client, dialect: Server, served: ServedModel, route: Route, chat: Chat) -> bool:
    """Whether a logit_bias can force a token that the model would not choose."""
    ids, forced = chat.vocabulary.encode("1, 2, 3,"), chat.vocabulary.encode("Z")[-1]
    sampling = dialect.sampling(Sampling(), 0) | {"logit_bias": {str(forced): 100.0}}
    body = {"model": served.id, **route.body(ids, 2, sampling, None)}
    answer = client.fetch(Call(route.path, body, route.read, optional=True))
    return not isinstance(answer, Rejected) and set(answer.tokens or ()) == {forced}


def check_tokenizer(client: Client, dialect: Server, served: ServedModel, chat: Chat, name: str) -> None:
    """Raises where the server's tokens are not ours."""
    vocabulary, text = chat.vocabulary, _probe_text(chat)
    ours, theirs = vocabulary.encode(text), _their_tokens(client, dialect, served, text)
    if isinstance(theirs, list):
        if theirs == ours or (theirs[1:] == ours and theirs[0] in vocabulary.added):  # with a BOS in front
            return
        inside = theirs and min(theirs) >= 0 and max(theirs) < len(vocabulary)
        same_text = inside and "".join(vocabulary.decode(theirs).split()).endswith("".join(text.split()))
        if same_text and set(ours) & vocabulary.added.keys() <= set(theirs):
            _warn(
                f"the server has the vocabulary of {name}, but splits text a little differently: {name}'s split is used"
            )
            return
    elif theirs is None:  # such a server gives no ids either, so the tokenizer only counts its text
        _warn(f"the server shows nothing of its tokens, so any lengths that it does not report are in those of {name}")
        return
    elif abs(theirs - len(ours)) <= 2:
        return
    raise InputError(
        f"the tokenizer of {name} is not that of the server's model {served.name}: they give other tokens for the same "
        "text. Give tokenizer= (--tokenizer) the folder or hub id of the model that is served.",
        "tokenizer",
    )


def _probe_text(chat: Chat) -> str:
    """Several scripts, words from all over the vocabulary, and the markers."""
    vocabulary, markers = chat.vocabulary, chat.markers
    spread = range(len(vocabulary) - 1, 0, -max(len(vocabulary) // 24, 1))
    words = [vocabulary.decode([token]).strip() for token in spread if token not in vocabulary.added]
    texts = [marker.text for marker in (markers.start, markers.end) if marker] if markers else []
    return " ".join([_PROBE_TEXT, *(word for word in words if word.isascii() and word.isalpha()), *texts, "end"])


def _their_tokens(client: Client, dialect: Server, served: ServedModel, text: str) -> list[int] | int | None:
    """The server's ids for `text`, or failing that their number."""

    def ask(path: str, **body: Any) -> Json:
        answer = client.fetch(Call(path, {"model": served.id, **body}, optional=True))
        return answer if isinstance(answer, dict) else {}

    def count(answer: Json) -> int | None:
        return (answer.get("usage") or {}).get("prompt_tokens") or None

    if dialect.count_request:
        path, body, key = dialect.count_request(text)
        return ask(path, **body).get(key) or None
    if _are_ids(tokens := ask("/tokenize", **dialect.tokenize_body(text)).get("tokens")):
        return tokens
    answer = ask("/v1/completions", prompt=text, max_tokens=1, return_token_ids=True)
    if _are_ids(tokens := (answer.get("choices") or [{}])[0].get("prompt_token_ids")):
        return tokens
    if count(answer):
        return count(answer)
    if (answer.get("choices") or [{}])[0].get("token_ids"):
        raise InputError(
            "the server gives token ids, but nothing by which to check that they are those of the tokenizer: connect "
            "with server='hosted', which needs none",
            "server",
        )
    # The server's chat template may not be ours, so only the difference between two messages says anything.
    short, long = (
        count(ask(CHAT, messages=[{"role": "user", "content": c}], max_tokens=1)) for c in ("A", f"A\n{text}")
    )
    return long - short - 1 if short and long else None


def _are_ids(tokens: Any) -> bool:
    return isinstance(tokens, list) and bool(tokens) and all(type(token) is int for token in tokens)


def _warn(message: str) -> None:
    warnings.warn(message, ThinklabWarning, stacklevel=4)
