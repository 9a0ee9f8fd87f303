"""Puts a rule's level or stated budget into a prompt, and refuses one that the chat template would not pass on."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy import ndarray

from thinklab.budgets.notices import collected, notify
from thinklab.budgets.request import Request
from thinklab.budgets.rules import Rule
from thinklab.budgets.settings import setting_text
from thinklab.budgets.wording import QUESTION, Wording
from thinklab.chat.detection import TAG
from thinklab.chat.prompts import Chat, Prompt
from thinklab.chat.template import Messages, checked_messages
from thinklab.errors import InputError

_NONSENSE = "no such value"
_LIKELY_DIAL = re.compile("effort|budget|level", re.IGNORECASE)


def worded(chat: Chat, given: Any, request: Request, *, by_chat: bool = False) -> tuple[Any, Request]:
    """One prompt and its request as they go to the model. With `by_chat`, a server applies the template."""
    if not (wording := request.wording):
        return given, request
    if isinstance(given, Sequence | ndarray) and any(hasattr(item, "__index__") for item in given[:1]):
        message = "a level or a stated budget cannot go into a prompt of token ids: give messages"
        raise InputError(message, next(iter(request.level), "rule"))
    messages = checked_messages(given)
    check_wordings(chat, messages, [request], by_chat=by_chat)
    return _rewritten(messages, wording), request.worded(by_chat=by_chat)


def check_wordings(chat: Chat, messages: Messages, requests: Sequence[Request], *, by_chat: bool = False) -> None:
    """`requests` differ in one rule's level or budget. Each must give these messages a prompt of its own."""
    seen: dict[tuple[int, ...], str] = {}
    closed = []
    for request in requests:
        wording = request.wording
        if not wording or by_chat:  # the server's template may not be ours
            continue
        values = {**wording.arguments, **wording.level}
        what = ", ".join(f"{name}={value!r}" for name, value in values.items()) or f"the budget {request.thinking}"
        field = next(iter(values), "rule")
        for name in values:
            _check_variable(chat, name)
        others = {name: value for name, value in request.template_arguments.items() if name not in values}
        plain = replace(request, rule=Rule("operator"), thinking=None, level={}, template_arguments=others)
        ordinary = _prompt(chat, messages, plain)
        try:
            prompt = _prompt(chat, _rewritten(messages, wording), request.worded())
        except InputError as error:
            cause = str(error).partition("refused the messages: ")[2]
            said = f"the chat template refuses {what}: {cause}" if cause else f"with {what}, {error}"
            raise InputError(said, field) from None
        if prompt.ids == ordinary.ids and not _is_default(chat, messages, plain, values, ordinary):
            advice = "See which values the chat template reads. The rule 'operator' measures the ordinary prompt"
            advice = _how_to_think(chat) if ordinary.state.closed else advice
            raise InputError(f"{what} changes nothing in the prompt, so the model would never see it. {advice}", field)
        if tag := _other_opener(chat, ordinary, prompt):
            raise InputError(
                f"with {what}, the chat template opens the thinking with {tag}, which is not the marker that it has by "
                "default. Sweep that value in a run of its own: give it in chat_template_kwargs, and load the model "
                "with think_start= and think_end=",
                field,
            )
        if (other := seen.setdefault(tuple(prompt.ids), what)) != what:
            raise InputError(f"the chat template makes the same prompt of {other} and {what}: keep one of them", field)
        closed.append(ordinary.state.closed and prompt.state.closed)
    if closed and all(closed):
        notify(f"a level or a stated budget has no thinking to steer. {_how_to_think(chat)}", stacklevel=5)


def _other_opener(chat: Chat, ordinary: Prompt, prompt: Prompt) -> str | None:
    """The tag that ends a prompt in place of the opening marker. Its thinking would be graded as the response."""
    if not ordinary.state.opened or prompt.state.opened or prompt.state.closed:
        return None
    usual, text = (chat.vocabulary.decode(each.ids).rstrip() for each in (ordinary, prompt))
    return next((tag for tag in TAG.findall(text)[-1:] if text.endswith(tag) and tag not in usual), None)


def _how_to_think(chat: Chat) -> str:
    switch = dict(chat.switch.on) or {"enable_thinking": True}
    return f"The thinking is off in this prompt. Turn it on with chat_template_kwargs={switch}"


def _check_variable(chat: Chat, name: str) -> None:
    if name.partition(".")[0] not in chat.template.variables:
        found = sorted(filter(_LIKELY_DIAL.search, chat.template.variables))
        others = f" It does read {', '.join(found)}." if found else ""
        raise InputError(
            f"the chat template does not read {name}, so that would change nothing in the prompt.{others} To limit "
            "this model's thinking, give a budget in tokens: thinking= in a sweep, reasoning_max_tokens in a request",
            name,
        )


def _is_default(chat: Chat, messages: Messages, plain: Request, values: Mapping[str, Any], ordinary: Prompt) -> bool:
    """Whether values that leave the prompt as it is are the template's default, and not ones that it does not know.

    They are if the template tells them from nonsense, or names them in its own text, as in "Reasoning Effort: Max".
    Nonsense passes for true, so a boolean is compared with its opposite.
    """
    if not values:
        return False
    others = {name: not value if isinstance(value, bool) else _NONSENSE for name, value in values.items()}
    with suppress(InputError):
        if _prompt(chat, messages, replace(plain, level=others).worded()) == ordinary:
            own = chat.vocabulary.decode(_prompt(chat, [each | {"content": "?"} for each in messages], plain).ids)
            return all(re.search(rf"\b{re.escape(setting_text(value))}\b", own, re.I) for value in values.values())
    return True


def _prompt(chat: Chat, messages: Messages, request: Request) -> Prompt:
    with collected():  # the request itself gives these warnings
        return chat.prompt(messages, request)


def _rewritten(messages: Messages, wording: Wording) -> Messages:
    messages = list(messages)
    if wording.prompt is not None:
        last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
        if last is None:
            raise InputError("the messages have no user turn to put the rule's prompt around", "messages")
        messages[last] = messages[last] | {"content": wording.prompt.replace(QUESTION, messages[last]["content"])}
    if wording.system is not None:
        own = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        messages[:own] = [{"role": "system", "content": wording.system}]
    return messages
