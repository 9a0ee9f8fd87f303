"""Learns from short greedy outputs what a chat template does not show: a model's markers, and how it closes."""

from dataclasses import replace
from datetime import datetime

from thinklab.budgets.completion import padding_around
from thinklab.budgets.formats import format_opening
from thinklab.budgets.notices import collected
from thinklab.budgets.request import Request
from thinklab.budgets.trace import Trace
from thinklab.chat.detection import TAG, mirror
from thinklab.chat.model import LanguageModel
from thinklab.chat.prompts import Chat
from thinklab.chat.rendering import USUAL_SWITCHES
from thinklab.chat.switches import OF_THINKING
from thinklab.errors import InputError

_QUESTION = "What is 17 + 25? Answer with the number alone."
_OPENING_TOKENS = 32  # a model that does not think has finished by then
# A thought that lacks only its full stop, since a real model would think about this for hundreds of tokens. It is in a
# model's own style: after a terse one, SmolLM3 closes as its template's empty block does.
_THOUGHT = (
    "Okay, let me add 17 and 25. The tens make 30 and the ones make 12, so the sum is 42.\n\n"
    "Wait, let me check that: 42 - 25 = 17. That is right, and nothing is left to check. Yes, it is 42"
)
_CLOSING_TOKENS = 256
_DATE = datetime(2000, 1, 1)  # for a template that prints it, so that the trial is the same on every day


def observed_chat(model: LanguageModel) -> Chat:
    """The model's chat, with its markers and its own closing."""
    chat = observed_markers(model)
    markers = chat.markers
    # A server that holds the budget injects what it was started with, and a text marker begins the response.
    if markers is None or model.chat_only or markers.format.lead or chat.sequence_given:
        return chat
    padding = _own_padding(model.with_chat(chat)) or markers.format.padding
    return replace(chat, markers=markers.closed_with(padding, chat.vocabulary))


def _thinking_request(chat: Chat) -> Request:
    arguments = {name: True for name in USUAL_SWITCHES if name in chat.template.variables}
    return Request(max_tokens=_OPENING_TOKENS, template_arguments=arguments | dict(chat.switch.on), now=_DATE)


def _output(model: LanguageModel, prompt: str | list[int], request: Request) -> Trace | None:
    with collected():
        try:
            asks = iter([(0, model.ask(prompt, request, 0))])
        except InputError:  # the context is too short, or the template wants other messages
            return None
        [answer] = (answer for ended in model.answers(lambda: next(asks, None)) for answer in ended)
    return answer.trace


def _own_padding(model: LanguageModel) -> tuple[str, str] | None:
    """The white space before and after the closing marker. None if the model does not close in time."""
    chat, markers = model.chat, model.chat.markers
    assert markers is not None
    try:
        prompt = chat.prompt(_QUESTION, _thinking_request(chat))
    except InputError:
        return None
    opener = "" if prompt.state.opened else markers.format.opener + markers.format.padding[0]
    for begun in (chat.vocabulary.encode_fragment(opener + _THOUGHT), ()):
        trace = _output(model, [*prompt.ids, *begun], Request(max_tokens=_CLOSING_TOKENS, response=2))
        if trace and trace.close and trace.close.kind == "natural" and len(trace.tokens) > trace.close.end:
            return padding_around(chat.vocabulary.pieces(trace.tokens), trace.close.end, markers.end.text)
    return None


def observed_markers(model: LanguageModel) -> Chat:
    """The model's chat, with the markers that its answer begins with. A model that answers at once does not think."""
    chat = model.chat
    if not chat.guessed or (trace := _output(model, _QUESTION, _thinking_request(chat))) is None:
        return chat
    output = chat.vocabulary.decode(trace.tokens)
    if seen := format_opening(output):
        return settled(chat, seen.start, seen.end)
    stops = [chat.vocabulary.decode([token]) for token in chat.eos]
    if (found := TAG.match(output.lstrip())) and (tag := found[0]) not in stops and any(map(str.isalpha, tag)):
        closers = [token for token in chat.vocabulary.added.values() if mirror(tag, token)]
        closers += [f"{tag[0]}/{tag[1:]}"] * ("|" not in tag)
        if closers and OF_THINKING.search(tag):
            return settled(chat, tag, closers[0])
        if chat.markers is None:
            return replace(chat, doubt=f"its output begins with {tag}")
    return settled(chat, None, None) if trace.finish == "stop" else chat


def settled(chat: Chat, think_start: str | None, think_end: str | None) -> Chat:
    """The chat of a model that was seen to write these markers, or to answer without any."""
    if think_end is None or (chat.markers and chat.markers.end.text == think_end):
        return replace(chat, guessed=False, doubt="")
    return replace(chat.with_markers(think_start, think_end), sequence_given=chat.sequence_given)
