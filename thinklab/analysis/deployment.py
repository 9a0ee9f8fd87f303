"""The request that deploys a cell, and the server that it is for."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from thinklab.analysis import requirements
from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.source import RunView
from thinklab.analysis.translation import Inexpressible, Measured, OtherEnding, own_rule, translate
from thinklab.budgets.dialect import BudgetFields, Server
from thinklab.budgets.dials import USUAL_FIELD
from thinklab.budgets.fields import Json, dotted, nested
from thinklab.budgets.mechanisms import Budgets, uncut_fields
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import OWN_SERVER, SERVERS, UNKNOWN_SERVER, named_server, server_for
from thinklab.budgets.services import HOSTED, demanding, hosted
from thinklab.budgets.startup import Setup
from thinklab.budgets.wording import Wording
from thinklab.chat.opening import Opening
from thinklab.errors import InputError

_UNCAPPED = 2**62  # the max_tokens of a run that has none. The fields that come from it are left out


class _Spelled(NamedTuple):
    """A cell in a server's fields."""

    fields: Json
    rule: Rule | None = None  # the one whose thinking budget the server's own fields hold
    notes: tuple[str, ...] = ()


def _overlaid(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {name: _overlaid(below.get(name), value) for name, value in above.items()}


class Deployment:
    """Without `server`, a cell is for the server of the sweep if that can hold a budget, or else for its rule's."""

    def __init__(self, source: RunView, grid: SampleGrid, server: str | None = None) -> None:
        self._source, self._grid, self._settings = source, grid, source.settings
        model = self._settings.model
        if model.by_usage and server not in (None, model.backend, UNKNOWN_SERVER.name):
            raise InputError("This run has no tokens, so it holds only for the service that it was swept on.", "server")
        self._chosen = self._swept_through() if server is None or model.by_usage else named_server(server)
        if server is not None and not source.rules:
            raise InputError("A table of samples gives no request, so it takes no server. Pass the run.", "server")
        if server is None and self._chosen and self._no_budget(grid.cells):
            self._chosen = None

    def server(self, cell: Cell) -> Server | None:
        return self._server(cell) if self._source.rules else None

    def server_name(self, cell: Cell) -> str | None:
        return server.name if (server := self.server(cell)) else None

    def to_send(self, cell: Cell, *, measured: bool = True) -> dict[str, Any]:
        """The attributes that tell a user what to send. A cell that has no figures yet gets no request."""
        wording, request = self.wording(cell), self.request(cell) if measured else None
        return {"request": request, "prompt": wording.prompt, "system": wording.system, "inject": self.injected(cell)}

    def can_express(self, cell: Cell) -> bool:
        return self.request(cell) is not None if self._source.rules else self._grid.mechanisms[cell.rule].deployable

    def request(self, cell: Cell) -> dict[str, Any] | None:
        return spelled.fields if isinstance(spelled := self._attempt(cell), _Spelled) else None

    def obstacle(self, cell: Cell) -> str | None:
        """Why no request expresses the cell, where that is known."""
        return str(obstacle) if isinstance(obstacle := self._attempt(cell), Inexpressible) else None

    def _attempt(self, cell: Cell) -> _Spelled | Inexpressible | None:
        try:
            return self._whole(cell) if self._source.rules else None
        except Inexpressible as obstacle:
            return obstacle

    def require_a_budget(self, cells: Iterable[Cell]) -> None:
        """Refuses a choice that unlimited thinking would win only for lack of rivals."""
        if reason := self._no_budget(cells):
            raise InputError(f"No thinking budget of this run can be deployed as it was measured: {reason}.", "server")

    def _no_budget(self, cells: Iterable[Cell]) -> str | None:
        """Why none of the cells with a budget can be deployed, if that lies with the sequence that they inject."""
        reason = None
        for cell in cells if self._source.rules else ():
            if cell.thinking_budget is not None and self._rule(cell).mechanism.injects:
                if isinstance(found := self._attempt(cell), _Spelled):
                    return None
                if isinstance(found, OtherEnding):
                    reason = reason or str(found)
        return reason

    def injected(self, cell: Cell) -> str | None:
        cuts = cell.thinking_budget is not None or self._grid.exits(cell.rule)
        known = self._source.rules and cuts and not self._settings.model.by_usage
        return self._sequence(self._source.rules[cell.rule]) if known else None

    def started_with(self, cell: Cell) -> str | None:
        """The injected sequence that the server must be started with, since the cell's request cannot carry it."""
        rule = spelled.rule if isinstance(spelled := self._attempt(cell), _Spelled) else None
        fields = rule and self._server(cell).fields_for(rule.kind)
        return self.injected(cell) if fields and not fields.sentence else None

    def wording(self, cell: Cell) -> Wording:
        return self._rule(cell).wording(cell.thinking_budget) if self._source.rules else Wording()

    def notes(self, cell: Cell) -> list[str]:
        """What the request alone does not reproduce."""
        if (found := self._attempt(cell)) is None:
            return []
        server, settings = self._server(cell), self._settings
        if isinstance(found, Inexpressible):
            return [
                f"No request can express this cell under the rule {cell.rule}: {found}."
                + f" To try it on {OWN_SERVER.title}, choose the server {OWN_SERVER.name!r}." * (not server.takes_rules)
            ]
        fields, rule, notes = found
        problems, conversations = self._source.problems.values(), self._source.conversations.values()
        return [
            *self._why_off_is_left_out(),
            f"The request is for {server.title}.",
            *notes,
            *requirements.of_budget(
                server, rule, self._setup(self.injected(cell)), self._models_sequence, settings.model
            ),
            *requirements.of_request(server, fields, settings, self._source.samples),
            *requirements.of_prompt(settings.updated(**self.wording(cell).texts), problems, conversations),
        ]

    def _why_off_is_left_out(self) -> Iterator[str]:
        """It is often the cheapest cell, and nothing in the figures shows why it was passed over."""
        off = next((cell for cell in self._grid.cells if not self._grid.thinks(cell.rule)), None)
        if off and (obstacle := self.obstacle(off)):
            yield f"No request deploys the rule {off.rule}: {obstacle}."

    def _rule(self, cell: Cell) -> Rule:
        return self._source.rules[cell.rule].at(cell.setting)

    def _swept_through(self) -> Server | None:
        if self._settings.model.backend == HOSTED:
            return demanding(hosted(self._settings.model.budget_field), self._settings.observed)
        server = SERVERS.get(self._settings.model.backend or "")
        refused_extras = server and server.fallback and server.fallback.caveat in (self._settings.note or "")
        return server.fallback if server and refused_extras else server

    def _server(self, cell: Cell) -> Server:
        server = self._chosen
        if server is None and self._grid.exits(cell.rule):
            server = OWN_SERVER
        elif server is None:  # a rule that any server has, such as off, goes where the run's other rules go
            rules = self._source.rules[cell.rule], *self._source.rules.values()
            servers = (server_for(rule.kind) for rule in rules)
            server = next((each for each in servers if each is not UNKNOWN_SERVER), UNKNOWN_SERVER)
            server = OWN_SERVER if self._marker_obstacle(rules[0], server) else server
        model, default = self._settings.model, server.default_budget
        return (
            replace(server, lifts_budget=True)
            if default and (model.lifts_budget or default.applies_to(model.name))
            else server
        )

    def _whole(self, cell: Cell) -> _Spelled:
        server, rule, settings = self._server(cell), self._rule(cell), self._settings
        self._check_text_forks(cell, server)
        budgets = Budgets(cell.thinking_budget, cell.response_budget, self._max_tokens)
        spell = self._by_prompt if rule.mechanism.rewords else self._by_name if server.takes_rules else self._by_fields
        spelled = (self._as_exit if rule.early_exit else spell)(cell, rule, budgets, server)
        fields = server.lifted(spelled.fields) if rule.thinks else spelled.fields
        template = rule.mechanism.template_arguments(settings.chat_template_kwargs)
        if template and not server.takes_template_arguments:
            raise Inexpressible(f"{server.title} takes no arguments for the chat template")
        template |= fields.get("chat_template_kwargs", {})
        if self._opening and not rule.thinks and not server.takes_rules and server.takes_template_arguments:
            template |= self._opening.off_arguments
        arguments = {"chat_template_kwargs": template} if template else {}
        fields = {name: value for name, value in server.limited(fields).items() if value != _UNCAPPED}
        return self._with_extra_body(spelled._replace(fields=fields | self._sampling(server) | arguments), server)

    def _check_text_forks(self, cell: Cell, server: Server) -> None:
        """Ollama splits a fork's text again. Only a marker is sure to keep apart from the thinking before it."""
        model, sequence = self._settings.model, self.injected(cell)
        as_text = model.backend == "ollama" and not model.by_chat
        if as_text and server.name != model.backend and sequence and not sequence.startswith(model.closing_marker):
            raise OtherEnding(
                f"Ollama took each cut as text, and may have split {sequence!r} otherwise than {server.title} does. "
                "Sweep through that server, or on a local model"
            )

    def _with_extra_body(self, spelled: _Spelled, server: Server) -> _Spelled:
        if not (extra := self._settings.model.extra_body):
            return spelled
        if server.name != self._settings.model.backend:
            names = ", ".join(dotted(extra))
            raise Inexpressible(f"the run sent extra_body ({names}), which holds only for its own server")
        notes = ["Put your credential in place of ***."] if '"***"' in json.dumps(extra) else []
        return spelled._replace(fields=_overlaid(extra, spelled.fields), notes=(*spelled.notes, *notes))

    def _by_prompt(self, cell: Cell, rule: Rule, budgets: Budgets, server: Server) -> _Spelled:
        """A level goes the way that it went in the run, where the server allows that. Texts go into the notes."""
        wording, fields = self.wording(cell), uncut_fields(budgets, server)
        if fields is None:
            raise Inexpressible(f"{server.title} has no such response budget")
        if budgets.response is not None and (obstacle := self._marker_obstacle(Rule(server.default_rule), server)):
            raise Inexpressible(obstacle)
        usual, by_chat = USUAL_FIELD in wording.level, self._settings.model.by_chat
        as_field = by_chat or (usual and not server.takes_template_arguments)
        arguments = {**wording.arguments, **({} if as_field else nested(wording.level))}
        if arguments and not server.takes_template_arguments:
            raise Inexpressible(f"{server.title} takes no arguments for the chat template")
        fields |= nested(wording.level) if as_field else {}
        fields |= {"chat_template_kwargs": arguments} if arguments else {}
        notes = []
        if wording.level and as_field and server.name != self._settings.model.backend:
            notes.append(f"The level was not measured on {server.title}. Check that it passes the level to the model.")
        elif usual and not as_field and not server.takes_rules:
            notes.append(
                f"Some servers read {USUAL_FIELD} only as a field of the request itself. Check that the level changes "
                "the length of the thinking on yours."
            )
        return _Spelled(fields, None, tuple(notes))

    def _as_exit(self, cell: Cell, rule: Rule, budgets: Budgets, server: Server) -> _Spelled:
        exit_ = rule.early_exit
        assert exit_ is not None
        if not exit_.is_built_in:
            raise Inexpressible("no request can carry your function, though model.generate(rule=...) takes it")
        if not server.takes_rules:
            raise Inexpressible(f"{server.title} has no field for an early exit, and only {OWN_SERVER.title} has one")
        notes = rule.mechanism.deployment_notes(rule)
        named = exit_.answer_kind or self._settings.probed_kind
        kinds = sorted({named or problem.kind for problem in self._source.problems.values()})
        if len(kinds) == 1:  # a server would otherwise guess it from the prompt
            exit_ = exit_.changed(answer_kind=kinds[0])
        else:
            notes.append(f"Add each question's kind to the rule as answer_kind: {' or '.join(map(repr, kinds))}.")
        return self._by_name(cell, exit_, budgets, server)._replace(notes=tuple(notes))

    def _by_name(self, cell: Cell, rule: Rule, budgets: Budgets, server: Server) -> _Spelled:
        """For a server that takes any rule. Its ordinary fields are used where they say it all."""
        options = {name: list(value) if isinstance(value, tuple) else value for name, value in rule.to_json().items()}
        del options["label"]
        if len(options) == 1 and server.fields_for(rule.kind):
            return self._by_fields(cell, rule, budgets, server)
        fields = {
            "max_tokens": budgets.max_tokens,
            "rule": options if len(options) > 1 else rule.kind,
            "reasoning_max_tokens": budgets.thinking and min(budgets.thinking, budgets.max_tokens),
            "response_max_tokens": budgets.response,
        }
        left_to_server = rule.mechanism.injects_models_sequence(rule)
        given = {name: value for name, value in fields.items() if value is not None}
        return _Spelled(given, Rule(server.default_rule) if left_to_server and self.injected(cell) else None)

    def _by_fields(self, cell: Cell, rule: Rule, budgets: Budgets, server: Server) -> _Spelled:
        if obstacle := self._marker_obstacle(rule, server):
            raise Inexpressible(obstacle)
        model, sequence = self._settings.model, self._sequence(rule)
        notes = [] if rule.thinks else self._off_notes(server)
        own = server.fields_for(rule.kind)
        unspelled = own and own.sentence and rule.label in self._settings.injected
        if sequence and (isinstance(rule.inject, tuple) or unspelled):
            rule = rule.injecting(sequence)
        if counting := rule.mechanism.counting(rule, server):
            if budgets.thinking is None and budgets.response is None:
                return _Spelled({"max_tokens": budgets.max_tokens})
            if budgets.thinking is None:
                rule = Rule(server.default_rule)
            else:
                kept = self._kept(cell) if counting.sentence_inside else None
                measured = Measured(rule, counting, budgets.thinking, sequence, kept)
                rule, thinking, note = translate(measured, server, self._settings, self._opening)
                budgets, notes = budgets._replace(thinking=thinking), [note]
        own = server.fields_for(rule.kind) if budgets.thinking is not None else None
        ending = model.closing_marker
        if own and budgets.thinking is not None:
            ending = self._ending(rule, own, server, self._setup(sequence))
            budgets = budgets._replace(thinking=self._for_prompt(budgets.thinking, own))
            if ending != model.closing_marker and sequence:
                rule = rule.injecting(sequence)
        fields = rule.mechanism.request_fields(rule, budgets, ending, server)
        if fields is None:
            lacks_response = budgets.response is not None and rule.mechanism.deployable
            raise Inexpressible(f"{server.title} has no {'such response budget' if lacks_response else 'field for it'}")
        if budgets.thinking is None:
            return _Spelled(fields, None, tuple(notes))
        if own and own.sentence and own.has_own_sentence:
            fields.setdefault(own.sentence, "")
        return _Spelled(fields, rule if own else None, (*notes, *rule.mechanism.deployment_notes(rule)))

    def _ending(self, rule: Rule, fields: BudgetFields, server: Server, setup: Setup) -> str:
        """What the server adds to a request's sentence. Raises if it cannot be made to inject the sequence."""
        model, ending = self._settings.model, fields.ending(setup)
        if obstacle := fields.obstacle(setup):
            raise Inexpressible(obstacle)
        if rule.mechanism.marker_last and not setup.sequence.endswith(setup.marker):
            raise OtherEnding(f"{server.title} cannot inject the sequence {setup.sequence!r}. {own_rule(server)}")
        if ending == setup.marker or setup.sequence.endswith(ending):
            return ending
        if model.by_chat and model.backend == server.name:  # the very build was measured
            return setup.marker
        raise Inexpressible(
            f"with this chat template, {server.title} ends all that it injects in {ending!r}, and the cell had "
            f"{setup.sequence!r}. Give the rule an inject= with that ending"
        )

    def _for_prompt(self, thinking: int, fields: BudgetFields) -> int:
        if self._opening:
            return fields.for_prompt(thinking, self._opening.inside)
        if thinking == 0 and fields.forces_in_prompt and not self._settings.model.by_usage:
            raise Inexpressible("the run does not record how its prompts end, and a budget of 0 may then set no limit")
        return thinking

    def _setup(self, sequence: str | None) -> Setup:
        model, xml_tool_calls = self._settings.model, bool(self._opening and self._opening.xml_tool_calls)
        marker = model.closing_marker
        return Setup(model.name, model.think_start, marker, sequence or marker, xml_tool_calls)

    def _marker_obstacle(self, rule: Rule, server: Server) -> str | None:
        model, fields = self._settings.model, server.fields_for(rule.kind) or server.fields_for(server.default_rule)
        if server.takes_rules or model.think_end is None or self._settings.traces.imported:
            return None
        if model.think_start is None:
            return f"{server.title} knows no text marker such as {model.think_end!r}"
        if fields and fields.markers:
            split = self._opening is not None and max(self._opening.marker_tokens) > 1
            return fields.other_markers(server.title) if split or model.markers != fields.markers else None
        return None

    def _off_notes(self, server: Server) -> list[str]:
        """Raises unless the chat template is known to turn the thinking off."""
        model = self._settings.model
        if model.think_end is None or model.by_chat:  # there is no thinking, or the very request was measured
            return []
        if (opening := self._opening) is None:
            raise Inexpressible(
                "the run does not record whether its chat template reads enable_thinking. Repeat the call that made "
                "the run, which records that and generates nothing"
            )
        if opening.off_word:
            raise Inexpressible(
                f"this model's switch is no field: your client must add {opening.off_word} to a message"
            )
        if opening.off_arguments and not server.takes_template_arguments:
            raise Inexpressible(f"{server.title} takes no arguments for the chat template")
        if not opening.has_switch:
            raise Inexpressible(
                f"the chat template ignores enable_thinking, so on {server.title} the model would think in full. Your "
                f"client must apply the template, add {opening.off_suffix!r}, and send that to /v1/completions"
            )
        added = f"The cell's prompts ended in {opening.off_suffix!r}, which the chat template itself does not add."
        return [added] if opening.off_suffix else []

    def _sampling(self, server: Server) -> Json:
        """A server takes what a request leaves out from its own defaults, or from the model's files."""
        fields = requirements.sampling_fields(server, self._settings)
        return {name: value for name, value in fields.items() if name not in server.modelfile}

    def _sequence(self, rule: Rule) -> str | None:
        models_own = rule.mechanism.injects_models_sequence(rule) and rule.label not in self._settings.injected
        return (self._models_sequence if models_own else None) or self._settings.injected_text(rule)

    def _kept(self, cell: Cell) -> int | None:
        grid = self._grid
        cut = grid.rows_where([each == cell for each in grid.cells]) & grid.equals("thinking_end", "budget")
        lengths = np.unique(grid.numbers("thinking_tokens")[cut])
        return int(lengths[0]) if len(lengths) == 1 else None

    @cached_property
    def _max_tokens(self) -> int:
        settings = self._settings
        if (max_tokens := settings.max_tokens) is None:
            return _UNCAPPED
        if settings.model.context:  # some servers refuse what the context cannot hold
            max_tokens = min(max_tokens, settings.model.context - settings.longest_prompt)
        return max_tokens

    @cached_property
    def _opening(self) -> Opening | None:
        return Opening(**self._settings.opening) if self._settings.opening else None

    @property
    def _models_sequence(self) -> str | None:
        """The model's `think_truncate_prompt`, if it had one."""
        return self._opening.sequence if self._opening else None
