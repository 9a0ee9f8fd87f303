"""How to deploy a cell: the server, its request, and all that the request cannot carry."""

from __future__ import annotations

from typing import Any

from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.source import RunView
from thinklab.budgets.servers import server_for, server_settings
from thinklab.runs.notes import with_commands


class Deployment:
    def __init__(self, source: RunView, grid: SampleGrid) -> None:
        self._source, self._grid = source, grid

    def can_express(self, cell: Cell) -> bool:
        return self.request(cell) is not None if self._source.rules else self._grid.mechanisms[cell.rule].deployable

    def request(self, cell: Cell) -> dict[str, Any] | None:
        source = self._source
        if not source.rules:
            return None
        settings, rule = source.settings, source.rules[cell.rule]
        max_tokens = settings.max_tokens or int(source.samples["total_tokens"].max())
        if settings.model.context:  # some servers refuse what the context cannot hold
            max_tokens = min(max_tokens, settings.model.context - settings.longest_prompt)
        if isinstance(rule.inject, tuple) and (text := settings.injected_text(rule)):
            rule = rule.injecting(text)
        fields = rule.request_fields(*cell[1:], max_tokens, marker=settings.model.closing_marker)
        if fields is None:
            return None
        sampling = {name: value for name, value in settings.sampling.items() if value is not None}
        template = {**settings.chat_template_kwargs, **fields.get("chat_template_kwargs", {})}
        return fields | sampling | ({"chat_template_kwargs": template} if template else {})

    def injected(self, cell: Cell) -> str | None:
        source = self._source
        known = source.rules and cell.thinking_budget is not None
        return source.settings.injected_text(source.rules[cell.rule]) if known else None

    def notes(self, cell: Cell) -> list[str]:
        """What the request alone does not reproduce."""
        source = self._source
        if not source.rules:
            return []
        rule, request = source.rules[cell.rule], self.request(cell)
        if request is None:
            return [f"No request can express this cell under the rule {cell.rule}."]
        notes, settings, model = [], source.settings, source.settings.model
        if cell.thinking_budget is not None:
            notes += rule.mechanism.deployment_notes(rule)
            sequence = settings.injected_text(rule) or model.closing_marker
            ways, fields = (
                server_settings(rule.kind, sequence, model.think_start),
                server_for(rule.kind).fields_for(rule.kind),
            )
            not_in_request = (rule.inject or rule.stop_sentence) and fields and not fields.sentence
            if sequence != model.closing_marker and (ways or not_in_request):
                what = f"{rule.stop_sentence!r} before the closing marker" if rule.stop_sentence else repr(sequence)
                notes.append(
                    with_commands(f"The server itself must be set to inject {what}{':' if ways else '.'}", ways)
                )
        if model.context and request["max_tokens"] >= model.context and not server_for(rule.kind).clips_max_tokens:
            notes.append(
                f"The server may refuse a request whose prompt and max_tokens exceed its context ({model.context:,}). "
                "If it does, lower max_tokens."
            )
        if settings.system:
            notes.append("The run had a system prompt: send the same one.")
        return notes
