"""What a row of the table of servers says, and how a request is spelled from it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from thinklab.budgets.fields import Json, dotted, nested
from thinklab.budgets.startup import Setup

if TYPE_CHECKING:
    from thinklab.budgets.request import Sampling

NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
NEUTRAL = {**NO_PENALTIES, "min_p": 0.0, "repetition_penalty": 1.0}
PRESENCE, REPETITION = PENALTIES = ("presence_penalty", "repetition_penalty")


@dataclass(frozen=True)
class BudgetFields:
    """The request fields in which a server takes one rule's budgets. A dot in a name leads into a nested object."""

    rule: str  # the kind of rule whose counting the server follows
    thinking: tuple[str, ...]  # all of these are sent, for servers whose versions disagree
    response: str | None = None
    sentence: str | None = None  # for the text before the closing marker, if a request can carry one
    always: Mapping[str, Any] = field(default_factory=dict)
    within_max_tokens: bool = False  # the thinking budget may not be above max_tokens
    startup: Callable[[Setup], list[str]] = lambda setup: []  # without which it holds no budget, or injects otherwise
    started_with_sequence: bool = False  # the injected sequence is one of those settings, and no request can change it
    has_own_sentence: bool = False  # so is a sentence, which that of a request replaces, even an empty one
    obstacle: Callable[[Setup], str | None] = lambda setup: None  # why no setting gives a sequence
    ending: Callable[[Setup], str] = lambda setup: setup.marker  # what the server adds to a request's sentence
    markers: tuple[str, str] | None = None  # the only ones that it knows, each as one token
    needs_parser: bool = False  # to notice a natural close that differs from the injected sequence
    forces_in_prompt: bool = False  # where the budget runs out in the prompt, that uses up the injected tokens
    least: int = 0  # the smallest thinking budget that it takes
    required: bool = False  # nothing thinks without a budget below max_tokens, so unlimited is the largest of those

    def spell(self, thinking: int | None, response: int | None, sentence: str, max_tokens: int) -> Json:
        values: Json = {"max_tokens": max_tokens}
        if self.response and response is not None:
            values[self.response] = response
        values |= self.always
        if (thinking := self.spelled_budget(thinking, max_tokens)) is not None:
            values |= dict.fromkeys(self.thinking, thinking)
            if self.sentence and sentence:
                values[self.sentence] = sentence
        return nested(values)

    def spelled_budget(self, thinking: int | None, max_tokens: int) -> int | None:
        if self.required:
            return min(max_tokens if thinking is None else thinking, max_tokens - 1)
        return min(thinking, max_tokens) if self.within_max_tokens and thinking is not None else thinking

    def for_prompt(self, thinking: int, inside: int) -> int:
        """The budget to send for the same cut, where the prompt has `inside` tokens in an open block."""
        return max(thinking, inside) if self.forces_in_prompt else thinking

    def in_our_names(self, request: Json) -> Json:
        """A request that may be spelled in these fields, with its budget as `reasoning_max_tokens`."""
        flat = dotted(request)
        if "reasoning_max_tokens" not in flat and self.thinking[0] in flat:
            flat["reasoning_max_tokens"] = flat.pop(self.thinking[0])
        return nested({name: value for name, value in flat.items() if (name, value) not in self.always.items()})

    def other_markers(self, title: str) -> str:
        """Why a model with other markers cannot have this budget."""
        known = " and ".join(self.markers or ())
        return f"{title} ignores the {self.rule} rule's budget unless the model's markers are the single tokens {known}"


@dataclass(frozen=True)
class DefaultBudget:
    """A thinking budget that a server gives some models where the request has none."""

    share: float  # of max_tokens
    models: str  # a pattern for their names
    field: str  # a budget of max_tokens in this field lifts it
    envelope: str  # the object in which /v1/completions takes the fields of a chat request

    def applies_to(self, model: str) -> bool:
        return re.search(self.models, model, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Server:
    """A kind of server. The defaults suit one that is compatible with vLLM's extensions of OpenAI's API."""

    name: str  # for `connect(server=...)`, and what its /v1/models gives as `owned_by`
    title: str
    budgets: tuple[BudgetFields, ...]  # the first is its default rule
    clips_max_tokens: bool = False  # to the context left, where others refuse the request
    off_fields: Mapping[str, Any] = field(default_factory=lambda: {"chat_template_kwargs": {"enable_thinking": False}})
    off_by_default: bool = False  # nothing thinks without the fields that go with its budget
    limit_field: str = "max_tokens"
    for_chat_route: Callable[[Json], Json] = lambda fields: fields  # respells what only an API of its own takes
    for_other_rules: str = ""  # ends a refusal of a rule by chat, if there is another way to have it
    takes_template_arguments: bool = True
    takes_rules: bool = False  # a request can name any rule, with its options
    default_budget: DefaultBudget | None = None
    lifts_budget: bool = False  # for one connection or run: its model has that default budget

    neutral: Mapping[str, Any] = field(default_factory=lambda: NEUTRAL)  # turns off what thinklab does not sample with
    on_by_default: tuple[str, ...] = ()  # of those, the ones that a request must turn off for any model
    names: Mapping[str, str] = field(default_factory=dict)  # its own, for min_p and the penalties
    with_extras: Mapping[str, Any] = field(default_factory=dict)  # what a request needs if one of those is on
    counts_prompt: tuple[str, ...] = (REPETITION,)  # the penalties that also fall on the prompt's tokens
    min_p_first: bool = False  # it applies min-p before top-p, where thinklab does so after
    most_biases: int | None = None  # tokens in a logit_bias
    prefix_field: str | None = None  # for how many of the prompt's last tokens count as output
    may_ignore: tuple[str, ...] = ()  # options that it takes, but applies only to some models
    ignores: tuple[str, ...] = ()  # options that it takes, and never applies
    modelfile: tuple[str, ...] = ()  # options that its OpenAI route drops, and takes from the model's own file
    no_top_k: int | None = -1  # the value that filters nothing; None where the server has no such field
    top_k_setting: str = ""  # the line of a shell without which it ignores top_k
    context_setting: str = ""  # the line that sets its context, where that is not the model's by default
    greedy_top_p: float = 1.0
    keeps_seed: bool = False  # a draw depends on the seed and its position alone
    caveat: str = ""  # shown beside every figure
    logprobs_flag: str = ""  # without which it gives no log-probabilities
    raw_logprobs_setting: str = ""  # with which they are those before the temperature
    penalises_logprobs: bool = False  # they are those after the penalties, whatever it was started with

    routes: tuple[str, ...] = ("completions",)  # keys of `remote.routes.ROUTES`; the first that works is used
    chat_api: str = "openai"  # a key of `remote.chat_apis.CHAT_APIS`
    chat_fields: Mapping[str, Any] = field(default_factory=lambda: {"return_token_ids": True})  # for exact counts
    chat_logprob_fields: Mapping[str, Any] = field(default_factory=lambda: {"logprobs": True})
    tokenize_body: Callable[[str], Json] = lambda text: {"prompt": text, "add_special_tokens": False}
    properties_path: str | None = None  # where it tells its context and its slots, as llama.cpp does
    signature_path: str | None = None  # gives it away by a "version", where `owned_by` does not
    show_path: str | None = None  # where it describes a model, as Ollama does
    count_request: Callable[[str], tuple[str, Json, str]] | None = None  # for a text's length: path, body, answer's key
    limit_path: str | None = None  # where it tells a limit below the model's context, once the model is loaded
    read_limit: Callable[[Json, str], int] = lambda answer, model: 0
    pauses: bool = True  # it can stop at the closing marker
    reserve: int = 0  # tokens at the end of the context that it keeps for itself
    concurrency: int = 64
    fallback: "Server | None" = None  # how to ask it, if it refuses the fields above

    @property
    def rules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fields.rule for fields in self.budgets))

    def fields_for(self, kind: str) -> BudgetFields | None:
        return next((fields for fields in self.budgets if fields.rule == kind), None)

    @property
    def default_rule(self) -> str:
        """Without a field for a thinking budget, all that is left is to cut the output."""
        return self.rules[0] if self.rules else "truncate"

    def filters(self, sampling: "Sampling") -> Json:
        """The temperature, top-p and top-k."""
        greedy = sampling.temperature == 0 or (sampling.top_k == 1 and self.no_top_k is not None)
        fields = {"temperature": sampling.temperature, "top_p": self.greedy_top_p if greedy else sampling.top_p}
        if self.no_top_k is not None:
            fields["top_k"] = 1 if greedy else sampling.top_k or self.no_top_k
        return fields

    def sampling(self, sampling: "Sampling", seed: int) -> Json:
        """Every parameter, since each server has defaults of its own."""
        seed = seed if self.keeps_seed else seed % 2**31
        return {**self.filters(sampling), **self.neutral, **self.extras(sampling), "seed": seed}

    def extras(self, sampling: "Sampling") -> Json:
        """Those of min_p and the penalties that are on."""
        return self.asked(sampling.extras)

    def asked(self, sampling: Mapping[str, Any]) -> Json:
        """Just these parameters, in its spelling."""
        given = {self.names.get(name, name): value for name, value in sampling.items()}
        return {**given, **self.with_extras} if sampling.keys() & {"min_p", *PENALTIES} else given

    def lacks(self, sampling: "Sampling") -> list[str]:
        """Those of them for which it has no field."""
        known = (name for name in sampling.extras if self.neutral)  # a hosted service is sent what is asked for
        return [name for name in known if self.names.get(name, name) not in self.neutral]

    def differences(self, sampling: "Sampling") -> dict[str, str]:
        """For each option that is on, and that it applies otherwise than thinklab: how, in a sentence."""
        order = f"{self.title} applies min_p before top_p, which leaves fewer tokens than thinklab's own order"
        return ({"min_p": order} if self.min_p_first and sampling.min_p and sampling.top_p < 1 else {}) | {
            name: f"{self.title} applies {name} to the tokens of "
            + ("the prompt too" if name in self.counts_prompt else "the output alone")
            + f", and thinklab's own sampler {'does not' if name == PRESENCE else 'to the prompt too'}"
            for name in PENALTIES
            if name in sampling.extras and (name in self.counts_prompt) != (name == REPETITION)
        }

    def limited(self, fields: Json) -> Json:
        """A chat request, with its own names for max_tokens and for a level."""
        fields = self.for_chat_route(fields)
        return {self.limit_field if name == "max_tokens" else name: value for name, value in fields.items()}

    def lifted(self, fields: Json) -> Json:
        """A chat request that thinks, with no thinking budget but the one that it names."""
        if self.off_by_default:
            return nested(dotted(self.budgets[0].spell(None, None, "", fields["max_tokens"])) | dotted(fields))
        default = self.default_budget
        return {default.field: fields["max_tokens"]} | fields if default and self.lifts_budget else fields

    def lifted_completion(self, body: Json) -> Json:
        """The same for token ids. With thinking on, a budget would also replace the EOS that ends a fork's response."""
        if not (self.default_budget and self.lifts_budget):
            return body
        return body | {
            self.default_budget.envelope: {self.default_budget.field: body["max_tokens"], "enable_thinking": False}
        }
