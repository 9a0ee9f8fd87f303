"""`Effort` and `Prompted`: the rules that ask the model to think less, where the others cut it off."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from thinklab.budgets.checks import nonempty_text
from thinklab.budgets.mechanisms import ASKED, LEVELLED, Mechanism
from thinklab.budgets.rules import Rule
from thinklab.budgets.settings import ranked, setting_text
from thinklab.budgets.wording import BUDGET, QUESTION, Wording
from thinklab.errors import InputError

USUAL_FIELD = "reasoning_effort"
Level = str | int | float | bool


class _Dial(Rule):
    """It has none of the options of the rules that inject something."""

    def _set(self, kind: str, label: str | None, **options: Any) -> None:
        label = nonempty_text("label", kind if label is None else label)
        vars(self).update(vars(Rule("operator")), **options, kind=kind, label=label)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.to_json().items() if name != "kind")
        return f"{type(self).__name__}({', '.join(given)})"


@dataclass(frozen=True, init=False, repr=False)
class Effort(_Dial):
    """A model's own dial, such as "low", "medium" and "high". Each level is a cell, with no thinking budget.

    The level goes to the chat template, or into the request on a server that offers chat alone. It is the cell's value
    in the `setting` column. A level that the template refuses or ignores is an error.

    Args:
        levels: The levels: texts, numbers or booleans. Unless they are numbers, or the usual names from "none" to
            "max", list them from the least effort to the most.
        field: The name of the template's argument, or of the request's field. A dot leads into a nested object, as
            in "reasoning.effort".
        label: The rule's name in tables and charts. The default is "effort".

    Example:
        rules = ["operator", tl.Effort(["low", "medium", "high"])]
    """

    levels: tuple[Level, ...]
    field: str

    def __init__(self, levels: Iterable[Level] | Level, field: str = USUAL_FIELD, *, label: str | None = None) -> None:
        several = isinstance(levels, Iterable) and not isinstance(levels, str | bytes | dict)
        given: Any = levels if several else [levels]
        checked = tuple(map(_level, sorted(given, key=str) if isinstance(given, set | frozenset) else given))
        texts = list(map(setting_text, checked))
        if not texts:
            raise InputError("Effort needs at least one level, as in tl.Effort(['low', 'high'])", "levels")
        if repeated := [text for text in texts if texts.count(text) > 1]:
            raise InputError(f"the level {repeated[0]!r} is repeated: give each once", "levels")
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
        own, new = ({setting_text(level): level for level in rule.levels} for rule in (self, later))
        if any(own[text] != new[text] for text in own.keys() & new.keys()):  # such as 1 and "1"
            return None
        return later if own.keys() <= new.keys() else Effort((own | new).values(), self.field, label=self.label)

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
class Prompted(_Dial):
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


def _level(value: Any) -> Level:
    value = value.item() if hasattr(value, "item") else value
    if not (value.strip() if isinstance(value, str) else isinstance(value, Real) and math.isfinite(value)):
        hint = ". For the model's default, add the rule 'operator' with an unlimited budget" * (value is None)
        raise InputError(f"a level is a text, a number or a boolean, not {value!r}{hint}", "levels")
    return value
