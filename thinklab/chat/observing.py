"""Learns a model's thinking format from one short output, where its chat template does not show it."""

from dataclasses import replace

from thinklab.budgets.formats import format_opening
from thinklab.budgets.notices import collected
from thinklab.budgets.request import Request
from thinklab.chat.detection import TAG, mirror
from thinklab.chat.model import LanguageModel
from thinklab.chat.prompts import Chat
from thinklab.chat.rendering import USUAL_SWITCHES
from thinklab.chat.switches import OF_THINKING
from thinklab.errors import InputError

_QUESTION = "What is 17 + 25? Answer with the number alone."
_TOKENS = 32  # a model that does not think has finished by then


def observed_chat(model: LanguageModel) -> Chat:
    """The model's chat, with the markers that its answer begins with. A model that answers at once does not think."""
    chat = model.chat
    if not chat.guessed:
        return chat
    arguments = {name: True for name in USUAL_SWITCHES if name in chat.template.variables}
    with collected():
        try:
            ask = model.ask(_QUESTION, Request(max_tokens=_TOKENS, template_arguments=arguments), 0)
        except InputError:  # the context is too short, or the template wants other messages
            return chat
        asks = iter([(0, ask)])
        [answer] = (answer for ended in model.answers(lambda: next(asks, None)) for answer in ended)
    output = chat.vocabulary.decode(answer.trace.tokens)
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
    return settled(chat, None, None) if answer.trace.finish == "stop" else chat


def settled(chat: Chat, think_start: str | None, think_end: str | None) -> Chat:
    """The chat of a model that was seen to write these markers, or to answer without any."""
    if think_end is None or (chat.markers and chat.markers.end.text == think_end):
        return replace(chat, guessed=False, doubt="")
    learnt = chat.with_markers(think_start, think_end)
    assert learnt.markers is not None
    return replace(learnt, markers=replace(learnt.markers, observed=True), given=chat.given)
