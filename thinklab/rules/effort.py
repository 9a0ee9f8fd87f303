"""`Effort`: the rule that sets a model's own level of reasoning."""

from collections.abc import Iterable

from thinklab.core.cell_request import Method
from thinklab.core.checks import nonempty_text
from thinklab.core.fields import Json
from thinklab.errors import InputError
from thinklab.rules.base import register
from thinklab.rules.settings import SettingsRule, checked_settings

USUAL_FIELD = "reasoning_effort"
Level = str | int | float | bool


@register
class Effort(SettingsRule):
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

    kind, method = "effort", Method.PROMPT
    summary = "the prompt asks for a level of effort, and nothing is cut"
    budgeted = False
    settings_argument, setting_noun = "levels", "level"

    levels: tuple[Level, ...]
    field: str

    def __init__(self, levels: Iterable[Level] | Level, field: str = USUAL_FIELD, *, label: str | None = None) -> None:
        values = checked_settings("levels", levels)
        if not all(nonempty_text("field", field).split(".")):
            raise InputError(f"field must be a name, or names with dots between them, not {field!r}", "field")
        self._set(label, {"levels": values, "field": field})

    @property
    def level(self) -> Json:
        """The one level of a request, under its field."""
        self.check_request()
        return {self.field: self.levels[0]}
