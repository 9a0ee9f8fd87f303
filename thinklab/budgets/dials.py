"""`Effort` and `Prompted`: the rules that ask the model to think less, where the others cut it off."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from thinklab.budgets.checks import nonempty_text
from thinklab.budgets.mechanisms import ASKED, LEVELLED, Mechanism
from thinklab.budgets.rules import OwnRule, Rule
from thinklab.budgets.settings import checked_settings, joined_settings, ranked, setting_text
from thinklab.budgets.wording import BUDGET, QUESTION, Wording
from thinklab.errors import InputError

USUAL_FIELD = "reasoning_effort"
Level = str | int | float | bool


@dataclass(frozen=True, init=False, repr=False)
class Effort(OwnRule):
    """A model's own dial, such as "low", "medium" and "high". Each level is a cell, with no thinking budget.

    The level goes to the chat template, or into the request on a server that offers chat alone. It is the cell's value
    in the `setting` column. A level that the template refuses or ignores is an error.

    Args:
        levels: The levels: texts, numbers or booleans. Unless they are numbers from 0 up, or the usual names from
            "none" to "max", list them from the least effort to the most.
        field: The name of the template's argument, or of the request's field. A dot leads into a nested object, as
            in "reasoning.effort".
        label: The rule's name in tables and charts. The default is "effort".

    Example:
        rules = ["operator", tl.Effort(["low", "medium", "high"])]
    """

    levels: tuple[Level, ...]
    field: str

    def __init__(self, levels: Iterable[Level] | Level, field: str = USUAL_FIELD, *, label: str | None = None) -> None:
        checked = checked_settings("levels", levels, "tl.Effort(['low', 'high'])")
        if not all(nonempty_text("field", field).split(".")):
            raise InputError(f"field must be a name, or names with dots between them, not {field!r}", "field")
        self._set("effort", label, levels=checked, field=field)

    @property
    def mechanism(self) -> Mechanism:
        """What this kind of rule does."""
        return LEVELLED

    @property
    def settings(self) -> tuple[str | None, ...]:
        """The levels as texts, from the least effort to the most."""
        return tuple(ranked(map(setting_text, self.levels)))

    def at(self, setting: str | None) -> "Effort":
        return Effort([level for level in self.levels if setting_text(level) == setting], self.field, label=self.label)

    def joined(self, later: Rule) -> Rule | None:
        if not isinstance(later, Effort) or (later.field, later.label) != (self.field, self.label):
            return None
        levels = joined_settings(self.levels, later.levels)
        return None if levels is None else Effort(levels, self.field, label=self.label)

    def wording(self, thinking: int | None) -> Wording:
        if len(self.levels) > 1:
            raise InputError(f"one request has one level: give tl.Effort({self.levels[0]!r}), or use tl.sweep", "rule")
        return Wording(level={self.field: self.levels[0]})

    def to_json(self) -> dict[str, Any]:
        """The rule as plain JSON, which `rules=` and `--rules` take too.

        Example:
            tl.Effort(["low", "high"]).to_json()
        """
        return {"kind": self.kind, "levels": list(self.levels), "field": self.field, "label": self.label}


@dataclass(frozen=True, init=False, repr=False)
class Prompted(OwnRule):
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
            raise InputError(
                f"Prompted's prompt must contain {QUESTION}, where each problem goes: {prompt!r}", "prompt"
            )
        if template_argument is None and not any(BUDGET in text for text in (prompt or "", system or "")):
            raise InputError(
                f"Prompted has nowhere to put the budget: write {BUDGET} in its prompt or its system message, or name "
                "the chat template's argument with template_argument=",
                "prompt",
            )
        self._set("prompted", label, **options)

    @property
    def mechanism(self) -> Mechanism:
        """What this kind of rule does."""
        return ASKED

    def wording(self, thinking: int | None) -> Wording:
        if thinking is None:
            return Wording()
        prompt, system = (text and text.replace(BUDGET, str(thinking)) for text in (self.prompt, self.system))
        return Wording(prompt, system, {self.template_argument: thinking} if self.template_argument else {})

    def to_json(self) -> dict[str, Any]:
        """The rule as plain JSON, which `rules=` and `--rules` take too.

        Example:
            tl.Prompted(template_argument="thinking_budget").to_json()
        """
        names = ("kind", "prompt", "system", "template_argument", "label")
        return {name: value for name in names if (value := getattr(self, name))}


# By kind: the class of each rule that has its own.
DIALS: dict[str, type[Rule]] = {"effort": Effort, "prompted": Prompted}
