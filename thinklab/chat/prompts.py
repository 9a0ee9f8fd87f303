"""All of a model but its weights: how it is prompted, how it thinks, and how it stops."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from thinklab.budgets.checks import token_ids
from thinklab.budgets.formats import Switch
from thinklab.budgets.markers import Markers, PromptState, markers_of
from thinklab.budgets.notices import notify
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, FIELDS, Request, Sampling, resolve
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import UNKNOWN_SERVER
from thinklab.budgets.startup import Setup
from thinklab.budgets.turns import Turns
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.chat.detection import find_format
from thinklab.chat.files import ModelFiles
from thinklab.chat.headers import ends_answers, find_turns
from thinklab.chat.rendering import Renderings
from thinklab.chat.switches import with_word
from thinklab.chat.template import ChatTemplate, Messages, checked_messages
from thinklab.chat.tokenizer import load_template, load_vocabulary, special_tokens
from thinklab.errors import InputError

# What else a generation config can say that changes transformers' tokens, and the value that turns each off.
_UNAPPLIED: dict[str, Any] = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_p": 0,
    "typical_p": 1,
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **{name: [] for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")},
    **dict.fromkeys(("top_h", "stop_strings", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
_NAME_THEM = "Name its markers with think_start= and think_end= (--think-start, --think-end)"
_DISPLACED = (
    "the system prompt displaces the chat template's own instructions on how to think, so the model may think less or "
    "not at all. Put your text into the user's message, or repeat those instructions, with {end}, in the system prompt"
)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    state: PromptState
    warnings: tuple[str, ...] = ()  # for the caller to give once, however many prompts have them


@dataclass(frozen=True)
class Chat:
    vocabulary: Vocabulary
    template: ChatTemplate
    markers: Markers | None
    eos: tuple[int, ...]
    sampling: Sampling  # the model's own defaults
    context: int
    vocabulary_size: int  # of the embedding, which may be padded
    unapplied: tuple[str, ...] = ()  # sampling options that the model asks for, and that are off by default here
    guessed: bool = False  # these two are as in a `Finding`
    doubt: str = ""
    sequence_given: bool = False  # the injected sequence is a `think_truncate_prompt`

    def with_markers(self, think_start: str | None = None, think_end: str | None = None, **injected: Any) -> "Chat":
        """This chat with the format that the markers name, or else its own. `injected` is as for `markers_of`."""
        format_, guessed, doubt = find_format(self.template, self.vocabulary, self.eos, think_start, think_end)
        markers, eos = markers_of(self.vocabulary, format_, **injected), self.eos
        if markers and (
            stops := [token for token, text in self.vocabulary.added.items() if text in markers.format.stops]
        ):
            eos = tuple(dict.fromkeys(token for token in (*eos, *sorted(stops)) if token not in markers.end.ids))
        # A sequence is given for the markers that the model has now, so an output must not change those.
        given = any(injected.values())
        return replace(self, markers=markers, eos=eos, guessed=guessed and not given, doubt=doubt, sequence_given=given)

    @property
    def switch(self) -> Switch:
        return self.markers.format.switch if self.markers else Switch()

    def prompt(self, prompt: Any, request: Request) -> Prompt:
        """The tokens of a string (one user turn), of a list of messages, or of a list of token ids."""
        context, is_off, warnings = request.context or self.context, False, self._doubts(request)
        if _is_token_ids(prompt):
            if len(prompt) >= context:
                raise _no_room(f"{len(prompt):,}", context, "prompt")
            if request.template_arguments.keys() - {"enable_thinking"}:
                raise InputError("chat_template_kwargs cannot apply to a prompt of token ids", "chat_template_kwargs")
            ids = turn = token_ids("prompt", prompt, self.vocabulary_size)
        else:
            messages = checked_messages(prompt)
            text, turn_text, is_off = self._render(messages, request)
            if request.rule.thinks and not is_off and self._displaces_instructions(messages, text):
                assert self.markers is not None
                warnings += (_DISPLACED.format(end=self.markers.end.text),)
            self.check_length(text, "messages", context)
            ids, turn = self.vocabulary.encode(text), self.vocabulary.encode(turn_text)
            if not ids:
                raise InputError("the chat template made an empty prompt of these messages", "messages")
            if max(ids) >= self.vocabulary_size:
                raise InputError(f"the tokenizer gave the id {max(ids)}, which the model lacks: they do not match")
        state = self.markers.prompt_state(turn, self.vocabulary) if self.markers else PromptState()
        if is_off and not (state.opened and self.markers and self.markers.start):
            state = PromptState(closed=True)
        if not request.rule.thinks and self.markers and not state.closed:
            ids, state = [*ids, *self._empty_block(state)], PromptState(closed=True)
        if len(ids) >= context:
            raise _no_room(f"{len(ids):,}", context, "prompt" if _is_token_ids(prompt) else "messages")
        return Prompt(ids, state, warnings)

    def check_format(self) -> None:
        """Refuses to measure a model that shows signs of thinking between markers that are not known."""
        if self.doubt:
            message = f"all output would count as the response, since it is unclear how this model thinks: {self.doubt}"
            raise InputError(f"{message}. {_NAME_THEM}", "think_end")

    def check_length(self, text: str, field: str, context: int | None = None) -> None:
        """Refuses a text that is far too long, without taking the seconds to tokenise all of it."""
        if self.vocabulary.surely_exceeds(text, context := context or self.context):
            raise _no_room(f"more than {context:,}", context, field)

    def policy(self, prompt: Prompt, request: Request) -> Policy:
        if self.doubt and (request.thinking is not None or request.rule.always_acts):
            message = f"a thinking budget cannot be enforced, since it is unclear how this model thinks: {self.doubt}"
            raise InputError(f"{message}. {_NAME_THEM}", "reasoning_max_tokens")
        request = replace(request, rule=self._as_served(request))
        max_tokens = min(request.max_tokens or DEFAULT_MAX_TOKENS, (request.context or self.context) - len(prompt.ids))
        policy = resolve(
            request,
            prompt.state,
            max_tokens,
            vocabulary=self.vocabulary,
            markers=self.markers,
            eos=self.eos,
            prompt=prompt.ids,
        )
        if max(policy.inject, default=0) >= self.vocabulary_size:
            raise InputError(
                f"the injected sequence holds an id past the model's {self.vocabulary_size} tokens", "rule"
            )
        return replace(policy, turns=self.turns, scored=request.logprobs)

    @cached_property
    def turns(self) -> Turns:
        if self.markers and self.markers.format.turns:
            return self.markers.format.turns
        markers = [marker.text for marker in (self.markers.start, self.markers.end) if marker] if self.markers else []
        eos = [self.vocabulary.decode([token]) for token in self.eos]
        return find_turns(self.template, self.vocabulary.added.values(), list(filter(None, eos)), markers)

    def _as_served(self, request: Request) -> Rule:
        """The request's rule, with all that its server adds to a sentence under this template."""
        rule, message = request.rule, request.message
        if self.markers is None or (fields := UNKNOWN_SERVER.fields_for(rule.kind)) is None:
            return rule
        marker = self.markers.end.text
        ending = fields.ending(Setup("", None, marker, "", self.template.has_xml_tool_calls))
        if message is None and ending != marker:
            message = rule.stop_sentence
        return rule if message is None else rule.injecting(message + ending)

    def describe(self) -> dict[str, Any]:
        """What decides the tokens, for a run's record."""
        markers = self.markers
        return {
            "tokenizer": self.vocabulary.fingerprint,
            "think_start": markers.start.text if markers and markers.start else None,
            "think_end": markers.end.text if markers else None,
            **({"response_wrapper": list(wrapper)} if markers and any(wrapper := markers.format.wrapper) else {}),
            "injected_ids": list(markers.inject) if markers else None,
            **({"own_padding": list(markers.own_padding)} if markers and markers.own_padding else {}),
            **({"sequence_given": True} if self.sequence_given else {}),
            "eos_ids": list(self.eos),
            "context": self.context,
        }

    def switched_off(self, messages: Messages, arguments: Mapping[str, Any]) -> tuple[Messages, dict[str, Any]]:
        """The messages and the template's arguments that turn the thinking off, as far as the template can."""
        arguments, switch = {**arguments, "enable_thinking": False}, self.switch
        if self.markers is None or self.markers.format.ends_closed(self.template.render(messages, arguments)):
            return messages, arguments
        return with_word(messages, switch.word) if switch.word else messages, arguments | dict(switch.off)

    def _doubts(self, request: Request) -> tuple[str, ...]:
        """Refuses to call a model's thinking off if it may think between markers that are not known."""
        if self.markers is None and self.guessed and not request.rule.thinks and not self._reads_switch:
            raise InputError(
                "thinking cannot be turned off, since it is unclear whether and how this model thinks: "
                f"{self.doubt or 'its chat template has neither a switch nor a marker'}. {_NAME_THEM}. For a model "
                "that does not think, leave out the off rule and the thinking budgets",
                "rule",
            )
        message = f"it is unclear how this model thinks: {self.doubt}. All of its output counts as the response"
        return (f"{message}. {_NAME_THEM}",) if self.doubt else ()

    @cached_property
    def _reads_switch(self) -> bool:
        shown = Renderings(self.template)
        return shown.prompt({"enable_thinking": False}) != shown.prompt({"enable_thinking": True})

    def _displaces_instructions(self, messages: Messages, text: str) -> bool:
        if not self.markers or not (format_ := self.markers.format).instructions or format_.ends_closed(text):
            return False
        system = [message["content"] for message in messages if message["role"] == "system"]
        return bool(system) and format_.instructions not in text and format_.end not in "".join(system)

    def _ignoring(self, asked: bool) -> str:
        """What happens instead, where the template ignores enable_thinking."""
        switch = self.switch
        if self.markers is None:
            return "this model does not think"
        if asked and switch.on:
            return f"its thinking stays off unless chat_template_kwargs has {dict(switch.on)}"
        if asked:
            return "the model thinks as it always does"
        own = dict(switch.off) or (switch.word and switch.word[1])
        return f"its own switch, {own}, is used instead" if own else "an empty thinking block is added instead"

    def _render(self, messages: Messages, request: Request) -> tuple[str, str, bool]:
        """The prompt, its part that opens the assistant's turn, and whether it leaves the thinking off all the same."""
        arguments = dict(request.template_arguments)
        if (asked := arguments.get("enable_thinking")) is not None and "enable_thinking" not in self.template.variables:
            notify(f"the chat template ignores enable_thinking: {self._ignoring(asked)}", stacklevel=5)
        if not request.rule.thinks:
            messages, arguments = self.switched_off(messages, arguments)
        text = self.template.render(messages, arguments, request.now)
        without = self.template.render(messages, arguments, request.now, generation_prompt=False)
        differing = (at for at, (a, b) in enumerate(zip(text, without, strict=False)) if a != b)
        start = len(without) if text.startswith(without) else next(differing, len(text))
        if start == len(text):  # the template always opens the turn, so it starts after the last message
            content = messages[-1]["content"].strip()
            start = text.rfind(content) + len(content) if content and content in text else 0
        return text, text[start:], self.switch.leaves_off(text, arguments)

    def _empty_block(self, state: PromptState) -> tuple[int, ...]:
        assert self.markers is not None
        start, end, encode = self.markers.start, self.markers.end, self.vocabulary.encode_fragment
        if start is None:
            return end.ids
        inside, after = self.markers.format.padding
        return (*(encode(inside) if state.opened else start.ids + encode(inside * 2)), *end.ids, *encode(after))


def _no_room(tokens: str, context: int, field: str) -> InputError:
    return InputError(
        f"the prompt has {tokens} tokens, which leaves no room in the model's context of {context:,}", field
    )


def _is_token_ids(prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple) or getattr(prompt, "ndim", 0) == 1
    return is_list and len(prompt) > 0 and hasattr(prompt[0], "__index__")


def load_chat(files: ModelFiles, context: int, *, chat_template: str | None = None, **marker_options: Any) -> Chat:
    """`marker_options` are those of `Chat.with_markers`."""
    vocabulary, template = load_vocabulary(files), load_template(files, chat_template)
    config, generation = files.json("config.json"), files.json("generation_config.json")
    size = config.get("vocab_size") or len(vocabulary)
    own = special_tokens(files).get("eos_token", "")
    named = _eos_ids(files.name, vocabulary.token_id(own), generation, config)
    # A saved copy of Qwen3.5, or a chat fine-tune of a base model, names only the EOS of its pretraining.
    closing = vocabulary.token_id(own) if ends_answers(template, own) else None
    eos = named if closing is None or closing in named else (*named, closing)
    chat = Chat(vocabulary, template, None, eos, Sampling(), context, size)
    if all(marker_options.get(name) is None for name in ("think_truncate_prompt", "think_truncate_prompt_ids")):
        marker_options["think_truncate_prompt"] = files.json("tokenizer_config.json").get("think_truncate_prompt")
    chat = chat.with_markers(**marker_options)
    markers, eos = chat.markers, chat.eos
    if markers and set(markers.inject + markers.end.ids) & set(eos):
        raise InputError("the closing marker and the injected sequence must not hold an EOS token")
    if markers and max(markers.inject + markers.end.ids) >= size:
        raise InputError(f"the closing marker or the injected sequence holds an id past the model's {size} tokens")
    unapplied = tuple(name for name, neutral in _UNAPPLIED.items() if generation.get(name) not in (None, neutral))
    for option in unapplied:
        fate = "applies only if you give it too" if option in FIELDS else "does not apply"
        notify(f"{files.name} asks for {option}={generation[option]!s:.60}, which thinklab {fate}", stacklevel=3)
    return replace(chat, sampling=_default_sampling(generation), unapplied=unapplied)


def _eos_ids(name: str, own: int | None, generation: dict[str, Any], config: dict[str, Any]) -> tuple[int, ...]:
    """Those that the model's files name. `own` is the tokenizer's."""

    def listed(source: dict[str, Any]) -> list[int]:
        ids = source.get("eos_token_id")
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    ids = listed(generation) or [*listed(config), *([] if own is None else [own])]
    if not ids:
        raise InputError(f"{name} names no EOS token: set eos_token_id in its generation_config.json")
    return tuple(dict.fromkeys(ids))


def _default_sampling(generation: dict[str, Any]) -> Sampling:
    temperature = generation.get("temperature")
    samples = generation.get("do_sample", temperature is not None)
    temperature = (1.0 if temperature is None else temperature) if samples else 0.0
    return Sampling().override(temperature, generation.get("top_k"), generation.get("top_p"))
