"""Finds out how a chat template begins and ends a turn, by rendering a short conversation."""

from collections.abc import Iterable
from os.path import commonprefix

from thinklab.budgets.turns import Turns
from thinklab.chat.template import ChatTemplate
from thinklab.errors import InputError

_ASKED, _ANSWERED, _ASKED_AGAIN = "first-question", "first-answer", "second-question"
_CONVERSATION = [
    {"role": role, "content": text}
    for role, text in (("user", _ASKED), ("assistant", _ANSWERED), ("user", _ASKED_AGAIN))
]


def find_turns(template: ChatTemplate, controls: Iterable[str], eos: Iterable[str], markers: Iterable[str]) -> Turns:
    """`controls` are the tokenizer's added tokens, `eos` those that end a turn, and `markers` the thinking markers."""
    try:
        text, unopened = (template.render(_CONVERSATION, {}, generation_prompt=opens) for opens in (True, False))
    except InputError:  # a template for one turn alone
        return Turns()
    if _ANSWERED not in text or _ASKED_AGAIN not in text:
        return Turns()
    user = text.partition(_ANSWERED)[2].partition(_ASKED_AGAIN)[0]
    ending, opening = (each.rpartition(_ASKED_AGAIN)[2] for each in (unopened, text))
    assistant = opening.removeprefix(ending).strip() or opening  # some templates always open the assistant's turn
    for marker in markers:
        assistant = assistant.partition(marker)[0]
    controls = sorted(filter(str.strip, controls), key=len, reverse=True)
    # What ends a turn need not be an EOS token, but it follows the user's message too.
    ends = [*eos, *filter(None, [ending.strip()])]
    user, assistant = (_first_line(header, ends) for header in (user, assistant))
    shared = commonprefix([user, assistant])  # noqa: RUF071 (of texts, not of paths)

    def shortest(header: str, unlike: str) -> tuple[str, ...]:
        control = next((token for token in controls if header.startswith(token)), None)
        if control is None and header.startswith("<"):
            return (header,)
        if control is None:
            return ("\n" + header,) if any(map(str.isalpha, header)) else ()
        return (header if unlike.startswith(control) else control,)

    return Turns(shortest(assistant, shared), shortest(user, ""))


def ends_answers(template: ChatTemplate, token: str) -> bool:
    """Whether the template writes `token` after the assistant's last message."""
    try:
        text = template.render(_CONVERSATION[:2], {}, generation_prompt=False)
    except InputError:
        return False
    return bool(token) and token in text.partition(_ANSWERED)[2]


def _first_line(gap: str, ends: Iterable[str]) -> str:
    """The header in the text between two messages, without what ends the earlier one."""
    for end in ends:
        gap = gap.rpartition(end)[2].strip() or gap
    return gap.strip().partition("\n")[0]
