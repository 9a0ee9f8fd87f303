"""All of a model but its weights: how it is prompted, how it thinks, and how it stops."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from thinklab.budgets.checks import token_ids
from thinklab.budgets.markers import Markers, PromptState, find_markers
from thinklab.budgets.notices import notify
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, FIELDS, Request, Sampling, resolve
from thinklab.budgets.turns import Turns
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.chat.files import ModelFiles
from thinklab.chat.headers import find_turns
from thinklab.chat.template import ChatTemplate, Messages, checked_messages
from thinklab.chat.tokenizer import load_template, load_vocabulary, special_tokens
from thinklab.errors import InputError

_UNAPPLIED = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0, "typical_p": 1}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    state: PromptState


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

    def prompt(self, prompt: Any, request: Request) -> Prompt:
        """The tokens of a string (one user turn), of a list of messages, or of a list of token ids."""
        context = request.context or self.context
        if _is_token_ids(prompt):
            if len(prompt) >= context:
                raise _no_room(f"{len(prompt):,}", context, "prompt")
            if request.template_arguments.keys() - {"enable_thinking"}:
                raise InputError("chat_template_kwargs cannot apply to a prompt of token ids", "chat_template_kwargs")
            ids = turn = token_ids("prompt", prompt, self.vocabulary_size)
        else:
            text, turn_text = self._render(checked_messages(prompt), request)
            self.check_length(text, "messages", context)
            ids, turn = self.vocabulary.encode(text), self.vocabulary.encode(turn_text)
            if not ids:
                raise InputError("the chat template made an empty prompt of these messages", "messages")
            if max(ids) >= self.vocabulary_size:
                raise InputError(f"the tokenizer gave the id {max(ids)}, which the model lacks: they do not match")
        state = self.markers.prompt_state(turn, self.vocabulary) if self.markers else PromptState()
        if not request.rule.thinks and self.markers and not state.closed:
            ids, state = [*ids, *self._empty_block(state)], PromptState(closed=True)
        if len(ids) >= context:
            raise _no_room(f"{len(ids):,}", context, "prompt" if _is_token_ids(prompt) else "messages")
        return Prompt(ids, state)

    def check_length(self, text: str, field: str, context: int | None = None) -> None:
        """Refuses a text that is far too long, without taking the seconds to tokenise all of it."""
        if self.vocabulary.surely_exceeds(text, context := context or self.context):
            raise _no_room(f"more than {context:,}", context, field)

    def policy(self, prompt: Prompt, request: Request) -> Policy:
        max_tokens = min(request.max_tokens or DEFAULT_MAX_TOKENS, (request.context or self.context) - len(prompt.ids))
        policy = resolve(
            request, prompt.state, max_tokens, vocabulary=self.vocabulary, markers=self.markers, eos=self.eos
        )
        if max(policy.inject, default=0) >= self.vocabulary_size:
            raise InputError(
                f"the injected sequence holds an id past the model's {self.vocabulary_size} tokens", "rule"
            )
        return replace(policy, turns=self.turns)

    @cached_property
    def turns(self) -> Turns:
        markers = [marker.text for marker in (self.markers.start, self.markers.end) if marker] if self.markers else []
        eos = [self.vocabulary.decode([token]) for token in self.eos]
        return find_turns(self.template, self.vocabulary.added.values(), list(filter(None, eos)), markers)

    def describe(self) -> dict[str, Any]:
        """What decides the tokens, for a run's record."""
        markers = self.markers
        return {
            "tokenizer": self.vocabulary.fingerprint,
            "think_start": markers.start.text if markers and markers.start else None,
            "think_end": markers.end.text if markers else None,
            "injected_ids": list(markers.inject) if markers else None,
            "eos_ids": list(self.eos),
            "context": self.context,
        }

    def _render(self, messages: Messages, request: Request) -> tuple[str, str]:
        """The prompt, and its part that opens the assistant's turn: markers in the messages say nothing of that."""
        arguments = dict(request.template_arguments)
        asked = arguments.get("enable_thinking")
        ignored = asked is not None and "enable_thinking" not in self.template.variables
        if ignored:
            if self.markers is None:
                effect = "this model does not think"
            else:
                effect = "the model thinks as it always does" if asked else "an empty thinking block is added instead"
            notify(f"the chat template ignores enable_thinking: {effect}", stacklevel=5)
        if not request.rule.thinks:
            arguments["enable_thinking"] = False
        text = self.template.render(messages, arguments, request.now)
        without = self.template.render(messages, arguments, request.now, generation_prompt=False)
        differing = (at for at, (a, b) in enumerate(zip(text, without, strict=False)) if a != b)
        start = len(without) if text.startswith(without) else next(differing, len(text))
        if start == len(text):  # the template always opens the turn, so it starts after the last message
            content = messages[-1]["content"].strip()
            start = text.rfind(content) + len(content) if content and content in text else 0
        return text, text[start:]

    def _empty_block(self, state: PromptState) -> tuple[int, ...]:
        assert self.markers is not None
        start, end, encode = self.markers.start, self.markers.end, self.vocabulary.encode_fragment
        if start is None:
            return end.ids
        return (*(encode("\n") if state.opened else start.ids + encode("\n\n")), *end.ids, *encode("\n\n"))


def _no_room(tokens: str, context: int, field: str) -> InputError:
    return InputError(
        f"the prompt has {tokens} tokens, which leaves no room in the model's context of {context:,}", field
    )


def _is_token_ids(prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple) or getattr(prompt, "ndim", 0) == 1
    return is_list and len(prompt) > 0 and hasattr(prompt[0], "__index__")


def load_chat(files: ModelFiles, context: int, *, chat_template: str | None = None, **marker_options: Any) -> Chat:
    """`marker_options` are those of `find_markers`."""
    vocabulary, template = load_vocabulary(files), load_template(files, chat_template)
    config, generation = files.json("config.json"), files.json("generation_config.json")
    markers = find_markers(vocabulary, template.source, **marker_options)
    eos = _eos_ids(files, vocabulary, generation, config)
    size = config.get("vocab_size") or len(vocabulary)
    if markers and set(markers.inject + markers.end.ids) & set(eos):
        raise InputError("the closing marker and the injected sequence must not hold an EOS token")
    if markers and max(markers.inject + markers.end.ids) >= size:
        raise InputError(f"the closing marker or the injected sequence holds an id past the model's {size} tokens")
    unapplied = tuple(name for name, neutral in _UNAPPLIED.items() if generation.get(name) not in (None, neutral))
    for option in unapplied:
        fate = "applies only if you give it too" if option in FIELDS else "does not apply"
        notify(f"{files.name} asks for {option}={generation[option]}, which thinklab {fate}", stacklevel=3)
    return Chat(vocabulary, template, markers, eos, _default_sampling(generation), context, size, unapplied)


def _eos_ids(
    files: ModelFiles, vocabulary: Vocabulary, generation: dict[str, Any], config: dict[str, Any]
) -> tuple[int, ...]:
    def listed(source: dict[str, Any]) -> list[int]:
        ids = source.get("eos_token_id")
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    own = vocabulary.token_id(special_tokens(files).get("eos_token", ""))
    ids = listed(generation) or [*listed(config), *([] if own is None else [own])]
    if not ids:
        raise InputError(f"{files.name} names no EOS token: set eos_token_id in its generation_config.json")
    return tuple(dict.fromkeys(ids))


def _default_sampling(generation: dict[str, Any]) -> Sampling:
    temperature = generation.get("temperature")
    samples = generation.get("do_sample", temperature is not None)
    temperature = (1.0 if temperature is None else temperature) if samples else 0.0
    return Sampling().override(temperature, generation.get("top_k"), generation.get("top_p"))
