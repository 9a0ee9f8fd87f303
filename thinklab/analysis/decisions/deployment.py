"""`Deployment`: the server that each cell of a run is for, the request to send it, and what else its user must do."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from thinklab.analysis.decisions.cell_deployment import CellDeployment, OtherEnding, OwnFields, check_markers
from thinklab.analysis.scores import Scores
from thinklab.core.cell import Cell
from thinklab.core.cell_request import Method
from thinklab.core.fields import Json
from thinklab.core.problem import Problem
from thinklab.core.sampling import Sampling
from thinklab.errors import InputError
from thinklab.grading.kinds import KINDS
from thinklab.notes import Note, exact_json
from thinklab.remote.servers.base import Inexpressible, Measurement, Server
from thinklab.remote.servers.registry import GENERIC, OWN_SERVER, named_server, server_for, server_of_run
from thinklab.runs.settings import RunSettings


class Deployment:
    """Without `server`, a cell is for the server of the sweep if that can hold a budget, or else for its rule's.

    A bare table of samples has no settings, and so no server, request or notes.
    """

    def __init__(self, scores: Scores, server: str | None = None) -> None:
        self._scores, model = scores, scores.settings.model
        if model.by_usage and server not in (None, model.backend, GENERIC.name):
            raise InputError("This run has no tokens, so it holds only for the service that it was swept on.", "server")
        swept_on = server_of_run(model.backend, model.budget_field, scores.settings.observed)
        chosen = swept_on if server is None or model.by_usage else named_server(server)
        if server is not None and not scores.rules:
            raise InputError("A table of samples gives no request, so it takes no server. Pass the run.", "server")
        self._own_fields = OwnFields.of(scores.problems.values())
        self._cells = self._deploy_all(chosen) if scores.rules else {}
        if server is None and swept_on and self.why_no_budget(scores.cells):
            self._cells = self._deploy_all(None)

    def server_name(self, cell: Cell) -> str | None:
        return self._cells[cell].server.name if self._cells else None

    def request(self, cell: Cell) -> Json | None:
        return self._cells[cell].request if self._cells else None

    def injected(self, cell: Cell) -> str | None:
        return self._cells[cell].injected if self._cells else None

    def startup_sequence(self, cell: Cell) -> str | None:
        return self._cells[cell].startup_sequence if self._cells else None

    def obstacle(self, cell: Cell) -> str | None:
        """Why no request expresses the cell, where that is known."""
        return str(self._cells[cell].obstacle) if self._cells and self._cells[cell].obstacle else None

    def to_send(self, cell: Cell, *, measured: bool = True) -> dict[str, Any]:
        """The attributes that tell a user what to send. A cell that has no figures yet gets no request."""
        texts = self._cells[cell].texts if self._cells else {}
        return {
            "request": self.request(cell) if measured else None,
            "prompt": texts.get("prompt"),
            "system": texts.get("system"),
            "inject": self.injected(cell),
        }

    def can_express(self, cell: Cell) -> bool:
        if self._cells:
            return self.request(cell) is not None
        rule = self._scores.rule(cell.rule)  # Even a table knows which rules no server has.
        return rule.method is not Method.BUDGET_FIELD or server_for(rule.kind) is not GENERIC

    def why_no_budget(self, cells: Iterable[Cell]) -> str | None:
        """Why none of these cells with a budget can be deployed, if that lies with the sequence that they inject."""
        budgeted = [cell for cell in cells if cell.thinking_budget is not None and self._scores.rule(cell.rule).injects]
        if not self._cells or any(map(self.can_express, budgeted)):
            return None
        obstacles = (self._cells[cell].obstacle for cell in budgeted)
        return next((str(obstacle) for obstacle in obstacles if isinstance(obstacle, OtherEnding)), None)

    def notes(self, cell: Cell) -> list[Note]:
        """What the request alone does not reproduce."""
        if not self._cells:
            return []
        deployed, settings = self._cells[cell], self._scores.settings
        server, fields, setup = deployed.server, deployed.budget_fields, deployed.setup
        if deployed.request is None:
            text = f"No request can express this cell ({self._scores.titles[cell.rule]}): {deployed.obstacle}."
            remedy = f"To try it on {OWN_SERVER.title}, choose the server {OWN_SERVER.name!r}."
            return [Note("inexpressible", text, "" if server.takes_rules else remedy)]

        notes = [Note("server", f"The request is for {server.title}."), *deployed.notes]
        if self._scores.rule(cell.rule).prompt_only and cell.thinking_budget is not None:
            notes.append(Note("budget_not_enforced", "The prompt states the budget, and nothing enforces it."))
        if '"***"' in json.dumps(settings.model.extra_body):
            notes.append(Note("credential", "Put your credential in place of ***."))
        notes += server.startup_notes(fields, setup)
        if varying := sorted({name for example in self._own_fields.varying for name in example}):
            text = f"The problems had their own {' and '.join(varying)}. Send each request's own, beside its messages."
            notes.append(Note("own_fields", text))
        if "tools" in deployed.request or "tools" in varying:
            notes += server.tool_notes()
        if deployed.startup_sequence == setup.marker and deployed.opening and deployed.opening.sequence:
            reason = f"the cell did not use the model's sequence, {deployed.opening.sequence!r}"
            notes.append(Note("bare_marker", f"The server must inject the bare marker: {reason}."))
        notes += server.request_notes(self._measurement(deployed, deployed.request))
        if settings.max_tokens is None:
            text = "The log records no max_tokens, so the request sets none but the cell's own."
            notes.append(Note("no_max_tokens", text))
        return notes + _prompt_notes(settings.updated(**deployed.texts), self._scores.problems.values())

    def _deploy_all(self, chosen: Server | None) -> dict[Cell, CellDeployment]:
        scores, model = self._scores, self._scores.settings.model
        servers = {
            label: (chosen or self._server_of_rule(label)).for_model(model.name, lifts_budget=model.lifts_budget)
            for label in scores.labels
        }
        return {cell: CellDeployment(scores, cell, servers[cell.rule], self._own_fields) for cell in scores.cells}

    def _server_of_rule(self, label: str) -> Server:
        """A rule that any server has, such as off, goes where the run's other rules go."""
        rules = self._scores.rules
        servers = (server_for(rule.kind) for rule in (rules[label], *rules.values()))
        server = next((server for server in servers if server is not GENERIC), GENERIC)
        try:
            check_markers(self._scores.settings, server)
        except Inexpressible:
            return OWN_SERVER
        return OWN_SERVER if rules[label].method is Method.NAMED_RULE else server

    def _measurement(self, deployed: CellDeployment, request: Json) -> Measurement:
        settings, samples = self._scores.settings, self._scores.samples
        model = settings.model

        def largest(column: str) -> int:
            return int(samples[column].fillna(0).max()) if column in samples else 0

        needed = request.get("max_tokens") or largest("total_tokens")
        needed += settings.longest_prompt or largest("prompt_tokens")
        return Measurement(
            sampling=Sampling().override(**settings.sampling),
            sampling_fields=deployed.sampling,
            on_this_server=deployed.server.name == model.backend,
            by_chat=model.by_chat,
            needed_context=min(needed, model.context or needed),
        )


def _prompt_notes(settings: RunSettings, problems: Collection[Problem]) -> list[Note]:
    """What the messages must hold. Texts are given as JSON, which keeps each on one line and ready for a request."""
    conversations, notes = [problem for problem in problems if problem.is_conversation], []
    if settings.system is not None:
        text = "The run had this system prompt, so send the same one:"
        notes.append(Note("system_prompt", text, commands=[exact_json(settings.system)]))
    if settings.shots:
        text = "The run put these turns before each problem, so send the same ones:"
        notes.append(Note("shots", text, commands=[exact_json(settings.shots)]))
    if conversations:
        notes.append(Note("conversations", "The run sent each conversation whole, with its earlier turns."))

    if settings.prompt is not None:
        prompts = {"each question": settings.prompt}
    else:
        kinds = {problem.kind for problem in problems}
        prompts = {f"each {name} question": kind.prompt for name, kind in KINDS.items() if name in kinds}
    for questions, prompt in prompts.items():
        if prompt != "{question}":
            text = f"The run put {questions} into this user message, so send the same one:"
            notes.append(Note("prompt", text, commands=[exact_json(prompt)]))
        elif not settings.traces.imported and not conversations:
            notes.append(Note("prompt", f"The run sent {questions} as the whole user message."))
    has_system = settings.system is not None or any(talk.messages[0]["role"] == "system" for talk in conversations)
    if prompts and not has_system and not settings.traces.imported:
        notes.append(Note("no_system_prompt", "It had no system prompt, and adding one may change the results."))
    return notes
