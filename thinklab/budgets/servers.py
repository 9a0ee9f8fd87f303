"""The one table of servers: how each spells a budget and the sampling, and how it must be started.

The client, the audit, the recommendation and `Rule.request_fields` all read it. It is plain data, and lies below them.
"""

from dataclasses import replace
from typing import Any

from thinklab.budgets import startup
from thinklab.budgets.dialect import NEUTRAL, NO_PENALTIES, PENALTIES, PRESENCE, BudgetFields, DefaultBudget, Server
from thinklab.budgets.fields import Json
from thinklab.budgets.formats import KNOWN_PAIRS
from thinklab.budgets.startup import Setup
from thinklab.errors import InputError

# By default llama.cpp applies min-p, and the temperature after top-p. A sampler that is not listed is off.
_SAMPLERS = {"samplers": ["top_k", "temperature", "top_p"]}
# Its penalties look back 64 tokens by default. Inside Ollama, -1 may turn them off, so this outlasts any context.
_WHOLE_WINDOW = {"repeat_last_n": 2**20}
_GGUF_NAMES = {"repetition_penalty": "repeat_penalty"}


def _sglang_limit(info: Json, _model: str) -> int:
    """The context that goes with its longest request, which its KV cache may shorten. Inputs are 5 shorter still."""
    return int(info.get("max_req_len") or info["max_req_input_len"] + 5) + 1


def _ollama_limit(loaded: Json, model: str) -> int:
    """Models with the same weights share a process, which is listed under the name that started it."""
    lengths = {each["model"]: int(each["context_length"]) for each in loaded["models"]}
    return lengths.get(model) or min(lengths.values(), default=0)


def _think_as_effort(fields: Json) -> Json:
    """Ollama's OpenAI route drops `think`. A model that can think does so there by default."""
    rest, level = {name: value for name, value in fields.items() if name != "think"}, fields.get("think", True)
    return rest if level is True else rest | {"reasoning_effort": level or "none"}


_OPERATOR = BudgetFields(
    "operator", ("reasoning_max_tokens",), "response_max_tokens", within_max_tokens=True, started_with_sequence=True
)
_PROCESSOR = BudgetFields(
    "processor",
    ("logits_processors_args.thinking_budget",),
    "response_max_tokens",
    "logits_processors_args.think_stop_sentence",
)
_THINK_TAGS = ("<think>", "</think>")  # FastDeploy looks these very texts up in the vocabulary

# Ollama behind a gateway that passes on its OpenAI routes, but not /api/chat.
_OLLAMA_V1 = Server(
    "ollama",
    "Ollama",
    (),
    off_fields={"reasoning_effort": "none"},
    for_chat_route=_think_as_effort,
    takes_template_arguments=False,
    neutral=NO_PENALTIES,
    names=_GGUF_NAMES,
    counts_prompt=PENALTIES,
    may_ignore=PENALTIES,
    no_top_k=None,
    caveat="Ollama takes top_k, min_p and repeat_penalty from its Modelfile or its defaults, not from a request",
    context_setting="export OLLAMA_CONTEXT_LENGTH={}",
    routes=(),
    chat_fields={},
    signature_path="/api/version",
    # Its /v1/completions would count the chat template too.
    count_request=lambda text: (
        "/api/generate",
        {"prompt": text, "raw": True, "stream": False, "options": {"num_predict": 1}},
        "prompt_eval_count",
    ),
    limit_path="/api/ps",
    read_limit=_ollama_limit,
    pauses=False,
    reserve=2,
    concurrency=4,
)

# A recommended request is spelled for the first server here that has the cell's rule.
_TABLE = [
    Server(
        "fastdeploy",
        "FastDeploy",
        (
            replace(_OPERATOR, startup=startup.fastdeploy, markers=_THINK_TAGS),
            replace(
                _PROCESSOR, startup=lambda _: ["--logits-processors ThinkingBudgetLogitsProcessor"], markers=_THINK_TAGS
            ),
        ),
        clips_max_tokens=True,
        default_budget=DefaultBudget(0.8, "ernie.*vl", "reasoning_max_tokens", "suffix"),
        min_p_first=True,
        no_top_k=0,
        top_k_setting="export FD_SAMPLING_CLASS=rejection",
        greedy_top_p=0.0,  # some versions read temperature 0 as 1, and the default sampler has no top-k
        logprobs_flag="--enable-logprob",
        raw_logprobs_setting="--logprobs-mode raw_logprobs",
        chat_logprob_fields={"logprobs": True, "top_logprobs": 0},
        pauses=False,
        reserve=2,
    ),
    Server(
        "thinklab",
        "thinklab serve",
        (replace(_OPERATOR, startup=startup.own_server), _PROCESSOR),
        clips_max_tokens=True,
        takes_rules=True,
        prefix_field="prefix_tokens",
        no_top_k=0,
        keeps_seed=True,
        routes=("thinklab completions",),
    ),
    Server(
        "vllm",
        "vLLM",
        (
            BudgetFields(
                "vllm",
                ("thinking_token_budget",),
                startup=startup.vllm,
                started_with_sequence=True,
                obstacle=startup.vllm_obstacle,
                needs_parser=True,
            ),
        ),
        neutral=NEUTRAL | {"skip_special_tokens": False},
        min_p_first=True,
        most_biases=1024,
        raw_logprobs_setting="--logprobs-mode raw_logprobs",
    ),
    Server(
        "sglang",
        "SGLang",
        (BudgetFields("sglang", ("custom_params.thinking_budget",), startup=startup.sglang),),
        neutral=NEUTRAL | {"skip_special_tokens": False},
        counts_prompt=(),
        raw_logprobs_setting="SGLANG_RETURN_ORIGINAL_LOGPROB=1",
        penalises_logprobs=True,
        routes=("sglang completions", "sglang"),
        chat_fields={"return_token_ids": True, "separate_reasoning": False},
        limit_path="/server_info",
        read_limit=_sglang_limit,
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
                startup=startup.llamacpp,
                has_own_sentence=True,
                ending=startup.llamacpp_ending,
                forces_in_prompt=True,
            ),
        ),
        neutral=NO_PENALTIES | _SAMPLERS | {"min_p": 0.0, "repeat_penalty": 1.0, "dynatemp_range": 0.0, "mirostat": 0},
        clips_max_tokens=True,
        on_by_default=("samplers", "min_p"),
        names=_GGUF_NAMES,
        with_extras={"samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"], **_WHOLE_WINDOW},
        counts_prompt=PENALTIES,
        no_top_k=0,
        routes=("llamacpp unparsed", "llamacpp"),
        chat_fields={"logprobs": True, "top_logprobs": 1},  # the one place where its chat gives ids
        tokenize_body=lambda text: {"content": text, "add_special": False, "parse_special": True},
        properties_path="/props",
    ),
    replace(
        _OLLAMA_V1,
        neutral=NO_PENALTIES | {"min_p": 0.0, "repeat_penalty": 1.0},
        on_by_default=("min_p", "repeat_penalty", PRESENCE),
        with_extras=_WHOLE_WINDOW,
        modelfile=("top_k", "min_p", "repeat_penalty", *_WHOLE_WINDOW),
        no_top_k=0,
        caveat="",
        for_other_rules=(
            ". To have thinklab cut the thinking or turn it off itself, connect with the model's tokenizer= and "
            "chat_only=False"
        ),
        chat_api="ollama",
        show_path="/api/show",
        fallback=_OLLAMA_V1,
    ),
]

# A server that does not say what it is may take any of the others' fields, or none that OpenAI's API lacks.
_ANY_FIELDS: dict[tuple[str, ...], BudgetFields] = {}
for _fields in (fields for server in _TABLE for fields in server.budgets):
    # Where two servers use one name, the first has the say.
    _ANY_FIELDS.setdefault(_fields.thinking, replace(_fields, startup=lambda _: [], markers=None))
_GENERIC = Server("openai", "an OpenAI-compatible server", (*_ANY_FIELDS.values(),), pauses=False, concurrency=16)
_NO_TOP_K = "this server takes no top_k, so none is applied"
UNKNOWN_SERVER = replace(
    _GENERIC, fallback=replace(_GENERIC, neutral=NO_PENALTIES, no_top_k=None, caveat=_NO_TOP_K, chat_fields={})
)
SERVERS = {server.name: server for server in (*_TABLE, UNKNOWN_SERVER)}
OWN_SERVER = next(server for server in _TABLE if server.takes_rules)


def named_server(name: Any) -> Server:
    if not isinstance(name, str) or name not in SERVERS:
        raise InputError(f"unknown server {name!r}: choose from {', '.join(SERVERS)}", "server")
    return SERVERS[name]


def server_for(kind: str) -> Server:
    """The server to deploy a kind of rule on."""
    return next((server for server in _TABLE if server.fields_for(kind)), UNKNOWN_SERVER)


def server_settings(kind: str, sequence: str, opener: str | None, name: str = "") -> list[str]:
    """How to start each server of a rule whose requests cannot carry `sequence`, for the model of this name."""
    setup = Setup(name, opener, KNOWN_PAIRS.get(opener or "<think>", ""), sequence)
    budgets = (fields for server in _TABLE if (fields := server.fields_for(kind)) and fields.started_with_sequence)
    return [line for fields in budgets for line in fields.startup(setup)]
