"""What is known of a hosted model before anything is paid for: from its name, and from the service's list of models."""

import re
from dataclasses import dataclass

from thinklab.budgets.fields import Json
from thinklab.budgets.servers import SERVERS
from thinklab.budgets.services import CLAUDE_LEVEL, ON_REQUEST, OPENROUTER_BUDGET
from thinklab.errors import InputError

_LEVEL_FIELDS = ("reasoning.effort", "reasoning_effort")
_HAS_THINKING_TYPE = re.compile("(claude|deepseek)-[^/:]*$")  # their makers' names, and not a hub's or Ollama's
_ALWAYS_THINKS = re.compile(r"(models/|google/)?gemini-(3|2\.5-pro)")


@dataclass(frozen=True)
class Abilities:
    """OpenRouter drops or translates, in silence, what its list says that a model lacks."""

    model: str
    card: Json  # the model's entry in the list, if any
    ignores: tuple[str, ...]  # fields that the service is known to drop

    @property
    def _reasoning(self) -> Json:
        reasoning = self.card.get("reasoning")
        return reasoning if isinstance(reasoning, dict) else {}

    def demands(self, *, has_budget: bool) -> set[str]:
        """A budget field has a switch that goes with it."""
        if self._reasoning.get("default_enabled") is False:
            return {ON_REQUEST}
        if not has_budget and _HAS_THINKING_TYPE.match(self.model) and self.card.get("owned_by") not in SERVERS:
            return {"thinking.type"}
        return set()

    def check_field(self, name: str) -> None:
        if name in self.ignores:
            cure = f"give tl.Effort field={CLAUDE_LEVEL!r}" if name in _LEVEL_FIELDS else "leave it out"
            raise InputError(f"the service ignores {name} for {self.model}: {cure}", name)
        listed = self.card.get("supported_parameters")
        if listed and {name.partition(".")[0], name.removesuffix("_effort")}.isdisjoint(listed):
            raise InputError(f"the service ignores {name} for {self.model}, going by its list of models", name)

    def check_thinking(self, sent: Json, *, thinks: bool) -> None:
        """`sent` is a request, under dotted names."""
        reasoning, levels = self._reasoning, {sent[name] for name in _LEVEL_FIELDS if name in sent}
        mandatory = reasoning.get("mandatory") if reasoning else _ALWAYS_THINKS.match(self.model)
        if mandatory and (not thinks or "none" in levels):
            raise InputError(
                f"the thinking of {self.model} cannot be turned off: leave out the off rule and the level 'none'. "
                f"For less thinking, {self._cure()}",
                "rule",
            )
        if reasoning and OPENROUTER_BUDGET in sent and not reasoning.get("supports_max_tokens"):
            raise InputError(
                f"{self.model} takes no thinking budget, going by the service's list of models (it lacks "
                f"reasoning.supports_max_tokens): {self._cure()}",
                "reasoning_max_tokens",
            )
        if self._supported_levels is not None and (unknown := levels - {*self._supported_levels, "none"}):
            raise InputError(
                f"{self.model} has no level {unknown.pop()!r}, going by the service's list of models: {self._cure()}",
                "rule",
            )

    @property
    def _supported_levels(self) -> list[str] | None:
        """None for any. Where a model takes only a budget, OpenRouter makes one of a level."""
        reasoning = self._reasoning
        takes_any = not reasoning or reasoning.get("supports_max_tokens")
        listed = reasoning.get("supported_efforts", None if takes_any else [])
        return None if listed is None else [level for level in reversed(listed) if level not in (None, "none")]

    def _cure(self) -> str:
        levels = ["low", "high"] if self._supported_levels is None else self._supported_levels
        return f"sweep rules=[tl.Effort({levels})]" if levels else "sweep rules=['truncate']"
