"""`Chat`: all of a model but its weights. It turns a request into a prompt, and into a policy for that prompt."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from thinklab.chat.detection import find_format
from thinklab.chat.markers import Marker, Markers, PromptState, markers_of, no_markers_error
from thinklab.chat.rendering import QUESTION, Renderings, find_turns, with_word
from thinklab.chat.template import ChatTemplate, Messages, checked_messages
from thinklab.chat.tool_calls import ToolSupport, tool_support
from thinklab.chat.vocabulary import Vocabulary
from thinklab.core.checks import token_ids
from thinklab.core.requests import EFFORT, constraints
from thinklab.core.sampling import Sampling
from thinklab.core.thinking_format import CHANNELS, NEXT_MESSAGE, Switch, Turns
from thinklab.core.tools import tool_names
from thinklab.errors import InputError
from thinklab.notes import Note, warn
from thinklab.rules.policy import Policy
from thinklab.rules.request import DEFAULT_MAX_TOKENS, Request, already_closed

NAME_MARKERS = "Name its markers with think_start= and think_end= (--think-start, --think-end)"
_BY_CHAT = "a server's chat route, such as vLLM's: tl.connect(url, chat_only=True) (--chat-only true)"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    state: PromptState


@dataclass(frozen=True)
class Chat:
    vocabulary: Vocabulary
    template: ChatTemplate
    markers: Markers | None  # None: the model does not think, as far as is known
    eos: tuple[int, ...]
    sampling: Sampling  # the model's own defaults
    context: int
    vocabulary_size: int  # of the embedding, which may be padded
    unapplied: tuple[str, ...] = ()  # sampling options that the model asks for, and that are off by default here
    guessed: bool = False  # neither the user nor the template settles the markers, so a trial output may
    doubt: str = ""  # the signs of thinking that a model without known markers shows
    sequence_given: bool = False  # the injected sequence is a `think_truncate_prompt`

    def with_markers(self, think_start: str | None = None, think_end: str | None = None, **injected: Any) -> Self:
        """This chat with the format that the markers name, or else its own. `injected` is as for `markers_of`."""
        format_, guessed, doubt = find_format(self.template, self.vocabulary, self.eos, think_start, think_end)
        markers, eos = markers_of(self.vocabulary, format_, **injected), self.eos
        if markers:
            stops = sorted(token for token, text in self.vocabulary.added.items() if text in markers.format.stops)
            if stops:  # gpt-oss lists the token that ends its thinking among its EOS tokens
                eos = tuple(dict.fromkeys(token for token in (*eos, *stops) if token not in markers.end.ids))
        # A given sequence belongs to these markers, so a trial output must not change them.
        given = any(injected.values())
        return replace(self, markers=markers, eos=eos, guessed=guessed and not given, doubt=doubt, sequence_given=given)

    @property
    def switch(self) -> Switch:
        return self.markers.format.switch if self.markers else Switch()

    @cached_property
    def turns(self) -> Turns:
        if self.markers and self.markers.format.turns:
            return self.markers.format.turns
        eos = [text for token in self.eos if (text := self.vocabulary.decode([token]))]
        return find_turns(self.template, self.vocabulary.added.values(), eos, self._marker_texts)

    @cached_property
    def tool_support(self) -> ToolSupport:
        return tool_support(self.template)

    def check_fields(self, request: Request) -> None:
        """Refuses what cannot be done where thinklab itself makes the prompt and reads the tokens."""
        for name, value in constraints(request.chat_fields).items():
            raise InputError(f"{name}={value!r:.80} is enforced only by {_BY_CHAT}. Use that, or leave it out", name)
        if request.offered_tools and self.tool_support.argument and self.tool_support.format is None:
            cause = "thinklab cannot read the format in which this model calls tools"
            raise InputError(f"{cause}. Have them read by {_BY_CHAT}", "tools")
        for tool in request.offered_tools:
            if tool["function"].get("strict"):
                cause = f"the tool {tool['function']['name']!r} is strict, which is enforced only by {_BY_CHAT}"
                raise InputError(f"{cause}. Use that, or leave strict out", "tools")
        if request.offered_tools and self._opens_final_channel(request):
            cause = f"rule {request.rule.label!r} opens this model's final channel, in which it cannot call tools"
            remedy = f"To let it choose after a cut, use tl.Rule('operator', inject={NEXT_MESSAGE!r})"
            raise InputError(f"{cause}. {remedy}", "rule")

    def _opens_final_channel(self, request: Request) -> bool:
        """Whether the rule does so by default. A sequence that the user wrote is measured as it is."""
        rule = request.rule
        if self.markers is None or self.markers.end.text != CHANNELS.end:
            return False
        if not rule.thinks or (rule.probing and rule.takes_probes and not rule.probing.text):
            return True
        is_given = rule.inject is not None or (self.sequence_given and rule.injects_models_sequence)
        return rule.injects and request.limits_thinking and not is_given

    def describe(self) -> dict[str, Any]:
        """What decides the tokens, for a run's record."""
        markers = self.markers
        description: dict[str, Any] = {
            "tokenizer": self.vocabulary.fingerprint,
            "think_start": markers.start.text if markers and markers.start else None,
            "think_end": markers.end.text if markers else None,
        }
        if markers and any(markers.format.wrapper):
            description["response_wrapper"] = list(markers.format.wrapper)
        description["injected_ids"] = list(markers.inject) if markers else None
        if markers and markers.own_padding:
            description["own_padding"] = list(markers.own_padding)
        if self.sequence_given:
            description["sequence_given"] = True
        return description | {"eos_ids": list(self.eos), "context": self.context}

    def prompt(self, prompt: Any, request: Request) -> Prompt:
        """The tokens of a string (one user turn), of a list of messages, or of a list of token ids."""
        context, thinks = request.context or self.context, request.rule.thinks
        if not thinks and self.markers is None and self.guessed and not self._reads_switch:
            raise self._unclear("thinking cannot be turned off", "rule")
        if is_token_ids(prompt):
            field, (ids, state) = "prompt", self._of_token_ids(prompt, request, context)
        else:
            field, (ids, state) = "messages", self._of_messages(checked_messages(prompt), request, context)
        if not thinks and self.markers and not state.closed:  # the template has no switch
            ids, state = [*ids, *self._empty_block(self.markers, state)], PromptState(closed=True)
        if len(ids) >= context:
            raise _no_room(f"{len(ids):,}", context, field)
        return Prompt(ids, state)

    def policy(self, prompt: Prompt, request: Request) -> Policy:
        """The request's rule and budgets, worked out in tokens for this prompt."""
        markers, state = self.markers, prompt.state
        max_tokens = min(request.max_tokens or DEFAULT_MAX_TOKENS, (request.context or self.context) - len(prompt.ids))
        plain = Policy(
            self.vocabulary,
            markers,
            self.eos,
            max_tokens,
            reply_limit=None if request.response is None else min(request.response, max_tokens + 1),
            stop=tuple(Marker(text, self.vocabulary, by_id=False) for text in request.stop),
            prompt=prompt.ids,
            scored=request.logprobs,
            turns=self.turns,
            tools=request.offered_tools,
            call_format=self.tool_support.format if request.offered_tools else None,
        )
        if request.limits_thinking:
            if self.doubt:
                raise self._unclear("a thinking budget cannot be enforced", "reasoning_max_tokens")
            if state.closed:
                warn(already_closed(markers))
            elif markers is None:
                raise no_markers_error("a thinking budget", "reasoning_max_tokens")
        if markers is None or state.closed or not request.rule.thinks:
            return plain

        # A model with a text marker ends its "thinking" with EOS, so EOS has to close it.
        free = replace(plain, thinks=True, opened=state.opened, on_eos=() if markers.start else markers.end.ids)
        xml_tool_calls = self.template.has_xml_tool_calls
        rule = request.rule.as_served(markers.end.text, xml_tool_calls=xml_tool_calls, message=request.message)
        policy = rule.policy(free, request.thinking, state)
        if max(policy.inject, default=0) >= self.vocabulary_size:
            raise InputError(f"the injected sequence has an id past the model's {self.vocabulary_size} tokens", "rule")
        return policy

    def check_format(self) -> None:
        """Refuses to measure a model that shows signs of thinking between markers that are not known."""
        if self.doubt:
            raise self._unclear("all output would count as the response", "think_end")

    def check_length(self, text: str, field: str, context: int | None = None) -> None:
        """Refuses a text that is far too long, without taking the seconds to tokenise all of it."""
        context = context or self.context
        if self.vocabulary.surely_exceeds(text, context):
            raise _no_room(f"more than {context:,}", context, field)

    def switched_off(self, messages: Messages, arguments: Mapping[str, Any]) -> tuple[Messages, dict[str, Any]]:
        """The messages and the template's arguments that turn the thinking off, as far as the template can."""
        arguments, switch = {**arguments, "enable_thinking": False}, self.switch
        if self.markers is None or self.markers.format.ends_closed(self.template.render(messages, arguments)):
            return messages, arguments
        if switch.word:
            messages = with_word(messages, switch.word)
        return messages, arguments | dict(switch.off)

    def escape(self, text: str) -> str:
        """The text with a space inside each marker and special token, such as the one that ends a turn."""
        special = {token: spelling for token, spelling in self.vocabulary.added.items() if len(spelling.strip()) > 1}
        spellings = sorted(spelling.strip() for spelling in {*special.values(), *self._marker_texts})
        text = text.encode(errors="replace").decode()
        for form in (text, unicodedata.normalize("NFKC", text)):  # some tokenizers fold ＜ into <
            for spelling in spellings:
                form = form.replace(spelling, f"{spelling[0]} {spelling[1:]}") if spelling else form
            if special.keys().isdisjoint(self.vocabulary.encode(form)):
                return form
        raise InputError("it holds one of the model's special tokens")

    @property
    def _marker_texts(self) -> list[str]:
        return [marker.text for marker in (self.markers.start, self.markers.end) if marker] if self.markers else []

    def _of_token_ids(self, prompt: Any, request: Request, context: int) -> tuple[list[int], PromptState]:
        if len(prompt) >= context:
            raise _no_room(f"{len(prompt):,}", context, "prompt")
        if request.template_arguments.keys() - {"enable_thinking"}:
            raise InputError("chat_template_kwargs cannot apply to a prompt of token ids", "chat_template_kwargs")
        if request.tools:
            raise InputError("tools cannot go into a prompt of token ids: give messages", "tools")
        ids = token_ids("prompt", prompt, self.vocabulary_size)
        return ids, self._state_after(ids)

    def _of_messages(self, messages: Messages, request: Request, context: int) -> tuple[list[int], PromptState]:
        arguments = self._template_arguments(request)
        if not request.rule.thinks:
            messages, arguments = self.switched_off(messages, arguments)
        text, turn = self.template.render_turn(messages, arguments, request.now)
        self.check_length(text, "messages", context)
        self._check_tools_shown(text, messages, request)
        ids = self.vocabulary.encode(text)
        if not ids:
            raise InputError("the chat template made an empty prompt of these messages", "messages")
        if max(ids) >= self.vocabulary_size:
            raise InputError(f"the tokenizer gave the id {max(ids)}, which the model lacks: they do not match")

        state = self._state_after(self.vocabulary.encode(turn))
        opens_block = state.opened and self.markers and self.markers.start
        if self.switch.leaves_off(text, arguments) and not opens_block:
            state = PromptState(closed=True)
        if state.closed and arguments.get("enable_thinking") and self.switch.on.keys() - arguments.keys():
            remedy = f"Its own switch is chat_template_kwargs={dict(self.switch.on)}"
            warn(Note("ignored_switch", "the chat template ignores enable_thinking, so thinking stays off.", remedy))
        if request.rule.thinks and not state.closed and messages[0]["role"] == "system":
            self._check_instructions(text + messages[0]["content"])  # SmolLM3's template cuts "/think" out of it
        return ids, state

    def _template_arguments(self, request: Request) -> dict[str, Any]:
        arguments = dict(request.template_arguments)
        if EFFORT in request.chat_fields and EFFORT in self.template.variables and request.rule.thinks:
            arguments.setdefault(EFFORT, request.chat_fields[EFFORT])
        if request.tools:
            name = self.tool_support.argument
            if name is None:
                cause = "the model's chat template takes no tools, so the model would never see them"
                raise InputError(f"{cause}. Use another model, or give chat_template= one that does", "tools")
            if arguments.keys() & {"tools", name}:
                raise InputError("tools are given twice: leave them out of chat_template_kwargs", "tools")
            arguments[name] = list(request.tools)
        return arguments

    def _check_tools_shown(self, prompt: str, messages: Messages, request: Request) -> None:
        for name in tool_names(request.tools):
            if name not in prompt:  # as SmolLM3's does after "/system_override"
                raise InputError(f"the chat template leaves the tool {name!r} out of this prompt", "tools")
        if any(message.get("tool_calls") for message in messages) and not self.tool_support.shows_calls:
            text = "the chat template leaves out the calls of earlier turns, so the model sees only their results."
            warn(Note("calls_not_shown", text, "A server with this template does the same"))

    def _check_instructions(self, prompt: str) -> None:
        """Some templates explain the markers to the model only where there is no system prompt."""
        if self.markers and (marker := self.markers.end.text) in self._default_instructions and marker not in prompt:
            text = "the system prompt displaces the chat template's instructions to think, so the model may think less."
            remedy = f"Put your text into the user's message, or repeat those instructions, with {marker}"
            warn(Note("displaced_instructions", text, remedy))

    @cached_property
    def _default_instructions(self) -> str:
        return Renderings(self.template).prompt(self.switch.on).partition(QUESTION)[0]

    def _state_after(self, turn: list[int]) -> PromptState:
        return self.markers.prompt_state(turn, self.vocabulary) if self.markers else PromptState()

    def _empty_block(self, markers: Markers, state: PromptState) -> tuple[int, ...]:
        if markers.start is None:
            return markers.end.ids
        encode, (inside, after) = self.vocabulary.encode_fragment, markers.format.padding
        opening = encode(inside) if state.opened else markers.start.ids + encode(inside * 2)
        return opening + markers.end.ids + encode(after)

    def _unclear(self, consequence: str, field: str) -> InputError:
        doubt = self.doubt or "its chat template has neither a switch nor a marker"
        return InputError(f"{consequence}, since it is unclear how this model thinks: {doubt}. {NAME_MARKERS}", field)

    @cached_property
    def _reads_switch(self) -> bool:
        renderings = Renderings(self.template)
        return renderings.prompt({"enable_thinking": False}) != renderings.prompt({"enable_thinking": True})


def is_token_ids(prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple) or getattr(prompt, "ndim", 0) == 1
    return is_list and len(prompt) > 0 and hasattr(prompt[0], "__index__")


def _no_room(tokens: str, context: int, field: str) -> InputError:
    message = f"the prompt has {tokens} tokens, which leaves no room in the model's context of {context:,}"
    return InputError(message, field)
