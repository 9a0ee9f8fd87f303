"""Few-shot examples, as the turns that go before each problem."""

import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from thinklab.datasets.conversations import Message, is_conversation, read_messages
from thinklab.datasets.loading import load_dataset
from thinklab.datasets.problems import Dataset
from thinklab.datasets.prompting import prompt_messages
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.kinds import KINDS


def take_shots(shots: Any, data: Dataset, prompt: str | None) -> tuple[list[Message], Dataset]:
    """Return the turns, and the problems that are left to sweep."""
    shots = list(shots) if isinstance(shots, Iterator | tuple) else shots
    if shots is None or (isinstance(shots, Integral | list) and not shots):
        return [], data
    if is_conversation(shots):
        return _checked_turns(shots), data
    if isinstance(shots, Integral):
        if isinstance(shots, bool) or not 0 < int(shots) < len(data):
            raise InputError(f"shots={shots} must be from 0 to {len(data) - 1}, to leave a problem to sweep", "shots")
        shots, data = data[: int(shots)], data[int(shots) :]
    if isinstance(shots, list):
        shots = [dict(zip(("question", "answer"), each, strict=True)) if _is_pair(each) else each for each in shots]
    try:
        examples = load_dataset(shots)
        with warnings.catch_warnings(action="ignore"):
            # A worked solution makes a better shot than its last number.
            as_written = {each.asked: each.answer for each in load_dataset(shots, kind="open")}
    except InputError as error:
        raise InputError(f"shots: {error}", "shots") from None
    turns = []
    for example in examples:
        reply = (example.kind == "math" and as_written.get(example.asked)) or example.answer
        if not reply:
            raise InputError(f"shots: the example {example.id!r} has no answer to show", "shots")
        asked = prompt_messages(example, None, prompt or KINDS[data[0].kind].prompt)
        turns += [*(turn for turn in asked if turn["role"] != "system"), {"role": "assistant", "content": reply}]
    shown = {example.asked for example in examples}
    if len(kept := [problem for problem in data if problem.asked not in shown]) < len(data):
        if not kept:
            raise InputError("every problem is among the shots, which give its answer away: give other shots=", "shots")
        message = f"left out {len(data) - len(kept):,} problems that are among the shots, which give their answers away"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
        data = Dataset(kept, data.name, data.prompt)
    return turns, data


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _checked_turns(shots: Any) -> list[Message]:
    try:
        turns = read_messages(shots)
    except ValueError as error:
        raise InputError(f"shots {error}", "shots") from None
    roles = [turn["role"] for turn in turns]
    if "system" in roles or roles[0] != "user" or roles[-1] != "assistant":
        message = "shots must begin with a user turn and end with the assistant's. Give a system turn as system="
        raise InputError(message, "shots")
    return turns
