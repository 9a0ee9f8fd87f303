"""`Prompted`: the rule that states the thinking budget in the prompt."""

from thinklab.core.cell_request import Method
from thinklab.core.checks import nonempty_text
from thinklab.core.fields import Json
from thinklab.errors import InputError
from thinklab.rules.base import Rule, register

BUDGET, QUESTION = "{budget}", "{question}"


@register
class Prompted(Rule):
    r"""Tells the model its thinking budget, and cuts nothing. The unlimited cell has the ordinary prompt.

    Args:
        prompt: The user's turn, with `{question}` and `{budget}`. It takes the place of the sweep's own prompt, so
            repeat any instructions that are in that one.
        system: A system message with `{budget}`. It takes the place of the sweep's own.
        template_argument: The chat template's argument that takes the budget, such as Seed-OSS's "thinking_budget".
        label: The rule's name in tables and charts. The default is "prompted".

    Example:
        asked = tl.Prompted("{question}\nThink for at most {budget} tokens.", label="asked")
        tl.sweep(model, data, thinking=[32, None], rules=["operator", asked])
    """

    kind, method, noun = "prompted", Method.PROMPT, "budget in the prompt"
    summary = "the prompt asks for a budget, and nothing is cut"
    budget_noun, budget_phrase = "stated budget", "a prompt that states a thinking budget of {tokens}"
    baseline_rank = 1

    prompt: str | None
    system: str | None
    template_argument: str | None

    def __init__(
        self,
        prompt: str | None = None,
        *,
        system: str | None = None,
        template_argument: str | None = None,
        label: str | None = None,
    ) -> None:
        given = {"prompt": prompt, "system": system, "template_argument": template_argument}
        options = {name: None if text is None else nonempty_text(name, text) for name, text in given.items()}
        if prompt is not None and QUESTION not in prompt:
            raise InputError(f"Prompted's prompt must contain {QUESTION}, where each problem goes", "prompt")
        if template_argument is None and not any(BUDGET in text for text in (prompt or "", system or "")):
            raise InputError(
                f"Prompted has nowhere to put the budget: write {BUDGET} in its prompt or its system message, or name "
                "the chat template's argument with template_argument=",
                "prompt",
            )
        self._set(label, options)

    def texts(self, thinking: int | None) -> dict[str, str]:
        if thinking is None:
            return {}
        given = {"prompt": self.prompt, "system": self.system}
        return {name: text.replace(BUDGET, str(thinking)) for name, text in given.items() if text}

    def template_arguments(self, thinking: int | None) -> Json:
        return {self.template_argument: thinking} if self.template_argument and thinking is not None else {}
