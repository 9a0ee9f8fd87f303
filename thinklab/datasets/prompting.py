"""The messages that a model is given for a problem."""

from collections.abc import Sequence

from thinklab.datasets.conversations import Message, with_question
from thinklab.datasets.problems import Problem, render_prompt


def prompt_messages(
    problem: Problem, system: str | None, prompt: str | None, shots: Sequence[Message] = ()
) -> list[Message]:
    """The system turn, the shots, and the problem's turns with `prompt` around the last user turn.

    `system` takes the place of a problem's own system turn.
    """
    messages = with_question(problem.messages, render_prompt(problem, prompt))
    own = next(at for at, message in enumerate(messages) if message["role"] != "system")
    opening = messages[:own] if system is None else [{"role": "system", "content": system}]
    return [*opening, *shots, *messages[own:]]
