"""The one table of servers: how each spells a budget and the sampling, and how it must be started.

The client, the audit, the recommendation and `Rule.request_fields` all read it. It is plain data, and lies below them.
"""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinklab.budgets.request import Sampling

Json = dict[str, Any]

_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_NEUTRAL = {**_NO_PENALTIES, "min_p": 0.0, "repetition_penalty": 1.0}
# By default llama.cpp applies min-p, and the temperature after top-p. A sampler that is not listed is off.
_SAMPLERS = {"samplers": ["top_k", "temperature", "top_p"]}


@dataclass(frozen=True)
class BudgetFields:
    """The request fields in which a server takes one rule's budgets. A dot in a name leads into a nested object."""

    rule: str  # the kind of rule whose counting the server follows
    thinking: tuple[str, ...]  # all of these are sent, for servers whose versions disagree
    response: str | None = None
    sentence: str | None = None  # for the text before the closing marker, if a request can carry one
    always: Mapping[str, Any] = field(default_factory=dict)
    within_max_tokens: bool = False  # the thinking budget may not be above max_tokens

    def spell(self, thinking: int | None, response: int | None, sentence: str, max_tokens: int) -> Json:
        values: Json = {"max_tokens": max_tokens}
        if self.response and response is not None:
            values[self.response] = response
        values |= self.always
        if thinking is not None:
            values |= dict.fromkeys(self.thinking, min(thinking, max_tokens) if self.within_max_tokens else thinking)
            if self.sentence and sentence:
                values[self.sentence] = sentence
        return nested(values)


@dataclass(frozen=True)
class Server:
    """A kind of server. The defaults suit one that is compatible with vLLM's extensions of OpenAI's API."""

    name: str  # for `connect(server=...)`, and what its /v1/models gives as `owned_by`
    title: str
    budgets: tuple[BudgetFields, ...]  # the first is its default rule
    # From an injected sequence and the opening marker, the line of a shell that makes the server inject it.
    sequence_setting: Callable[[str, str], str] | None = None
    clips_max_tokens: bool = False  # to the context left, where others refuse the request

    neutral: Mapping[str, Any] = field(default_factory=lambda: _NEUTRAL)  # turns off what thinklab does not sample with
    no_top_k: int | None = -1  # the value that filters nothing; None where the server has no such field
    greedy_top_p: float = 1.0
    keeps_seed: bool = False  # a draw depends on the seed and its position alone
    caveat: str = ""  # shown beside every figure

    routes: tuple[str, ...] = ("completions",)  # keys of `remote.routes.ROUTES`; the first that works is used
    chat_fields: Mapping[str, Any] = field(default_factory=lambda: {"return_token_ids": True})  # for exact counts
    tokenize_body: Callable[[str], Json] = lambda text: {"prompt": text, "add_special_tokens": False}
    properties_path: str | None = None  # where it tells its context and its slots, as llama.cpp does
    pauses: bool = True  # it can stop at the closing marker
    reserve: int = 0  # tokens at the end of the context that it keeps for itself
    concurrency: int = 64
    fallback: "Server | None" = None  # how to ask it, if it refuses the fields above

    @property
    def rules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fields.rule for fields in self.budgets))

    def fields_for(self, kind: str) -> BudgetFields | None:
        return next((fields for fields in self.budgets if fields.rule == kind), None)

    def sampling(self, sampling: "Sampling", seed: int) -> Json:
        """Every parameter, since each server has defaults of its own."""
        greedy = sampling.temperature == 0
        fields = {"temperature": sampling.temperature, "top_p": self.greedy_top_p if greedy else sampling.top_p}
        if self.no_top_k is not None:
            fields["top_k"] = 1 if greedy else sampling.top_k or self.no_top_k
        return {**fields, **self.neutral, "seed": seed if self.keeps_seed else seed % 2**31}


def _vllm_setting(sequence: str, opener: str) -> str:
    config = {"reasoning_start_str": opener, "reasoning_end_str": sequence}
    return f"--reasoning-config {shlex.quote(json.dumps(config))}  # a flag of vllm serve"


_FASTDEPLOY_BUDGETS = (
    BudgetFields("operator", ("reasoning_max_tokens",), "response_max_tokens", within_max_tokens=True),
    BudgetFields(
        "processor",
        ("logits_processors_args.thinking_budget",),
        "response_max_tokens",
        "logits_processors_args.think_stop_sentence",
    ),
)

# A recommended request is spelled for the first server here that has the cell's rule.
_TABLE = [
    Server(
        "fastdeploy",
        "FastDeploy",
        _FASTDEPLOY_BUDGETS,
        lambda sequence, _: (
            f"export FD_LIMIT_THINKING_CONTENT_TRUNCATE_STR={shell_word(sequence)}  # before starting FastDeploy"
        ),
        clips_max_tokens=True,
        no_top_k=0,
        greedy_top_p=0.0,  # some versions read temperature 0 as 1, and the default sampler has no top-k
        caveat="FastDeploy applies top_k only when it runs with FD_SAMPLING_CLASS=rejection",
        pauses=False,
        reserve=2,
    ),
    Server(
        "thinklab",
        "thinklab serve",
        _FASTDEPLOY_BUDGETS,
        lambda sequence, _: f"--think-truncate-prompt {shell_word(sequence)}  # a flag of thinklab serve",
        clips_max_tokens=True,
        no_top_k=0,
        keeps_seed=True,
    ),
    Server(
        "vllm",
        "vLLM",
        (BudgetFields("vllm", ("thinking_token_budget",)),),
        _vllm_setting,
        neutral=_NEUTRAL | {"skip_special_tokens": False},
    ),
    Server(
        "sglang",
        "SGLang",
        (BudgetFields("sglang", ("custom_params.thinking_budget",)),),
        neutral=_NEUTRAL | {"skip_special_tokens": False},
        routes=("sglang completions", "sglang"),
        chat_fields={"return_token_ids": True, "separate_reasoning": False},
        reserve=8,
    ),
    Server(
        "llamacpp",
        "llama.cpp",
        (
            BudgetFields(
                "llamacpp",
                ("thinking_budget_tokens", "reasoning_budget_tokens"),  # build 9222's name, and that of later sources
                sentence="reasoning_budget_message",
                always=_SAMPLERS,
            ),
        ),
        neutral=_NO_PENALTIES | _SAMPLERS | {"min_p": 0.0, "repeat_penalty": 1.0, "dynatemp_range": 0.0, "mirostat": 0},
        no_top_k=0,
        routes=("llamacpp unparsed", "llamacpp"),
        chat_fields={"logprobs": True, "top_logprobs": 1},  # the one place where its chat gives ids
        tokenize_body=lambda text: {"content": text, "add_special": False, "parse_special": True},
        properties_path="/props",
    ),
]

# A server that does not say what it is may take any of the others' fields, or none that OpenAI's API lacks.
_ANY_FIELDS: dict[tuple[str, ...], BudgetFields] = {}
for _fields in (fields for server in _TABLE for fields in server.budgets):
    _ANY_FIELDS.setdefault(_fields.thinking, _fields)  # where two servers use one name, the first has the say
_GENERIC = Server("openai", "an OpenAI-compatible server", (*_ANY_FIELDS.values(),), pauses=False, concurrency=16)
_NO_TOP_K = "this server takes no top_k, so none is applied"
UNKNOWN_SERVER = replace(
    _GENERIC, fallback=replace(_GENERIC, neutral=_NO_PENALTIES, no_top_k=None, caveat=_NO_TOP_K, chat_fields={})
)
SERVERS = {server.name: server for server in (*_TABLE, UNKNOWN_SERVER)}


def server_for(kind: str) -> Server:
    """The server to deploy a kind of rule on."""
    return next((server for server in _TABLE if server.fields_for(kind)), UNKNOWN_SERVER)


def servers_started_with_sequence(kind: str) -> list[Server]:
    """The servers of a rule whose injected sequence is a setting, and cannot go into a request."""
    return [
        server
        for server in _TABLE
        if server.sequence_setting and (fields := server.fields_for(kind)) and not fields.sentence
    ]


def server_settings(kind: str, sequence: str, opener: str | None) -> list[str]:
    """How to start each of those servers so that it injects `sequence`."""
    servers = servers_started_with_sequence(kind)
    return [server.sequence_setting(sequence, opener or "") for server in servers if server.sequence_setting]


def nested(values: Mapping[str, Any]) -> Json:
    """`{"a.b": 1}` as `{"a": {"b": 1}}`."""
    result: Json = {}
    for name, value in values.items():
        *parents, last = name.split(".")
        inner = result
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = value
    return result


def shell_word(text: str) -> str:
    """One word of bash or zsh, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    named = {"\n": "\\n", "\\": "\\\\", "'": "\\'"}
    parts = (named.get(c) or (c if c.isprintable() else "".join(f"\\x{b:02x}" for b in c.encode())) for c in text)
    return f"$'{''.join(parts)}'"
