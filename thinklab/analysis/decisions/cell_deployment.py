"""`CellDeployment`: the request that makes one server do what one cell did, or the reason why there is none."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from thinklab.analysis.scores import Scores
from thinklab.core.cell import Cell
from thinklab.core.cell_request import CellRequest, Method
from thinklab.core.fields import Json, dotted, merged, nested
from thinklab.core.problem import Problem
from thinklab.models.opening import Opening
from thinklab.notes import Note
from thinklab.remote.servers.base import APPEND, FIRST_LIMIT, TWO_CALLS, BudgetFields, Inexpressible, Server, Setup
from thinklab.remote.servers.registry import server_of_run
from thinklab.rules.base import Rule
from thinklab.rules.effort import USUAL_FIELD
from thinklab.rules.policy import Counting
from thinklab.runs.settings import RunSettings

_UNCAPPED = 2**62  # the max_tokens of a run that has none. The fields that come from it are left out
_REPEAT_THE_CALL = "Repeat the call that made the run, which records that and generates nothing"


class OtherEnding(Inexpressible):
    """The server cannot cut or close the thinking as the cell did, so the sweep has to be repeated for it."""


class OwnFields(NamedTuple):
    """The tools and other fields that a run's problems brought along."""

    shared: Json  # by all of them, so that a request can have them
    varying: list[Json]  # an example of each other field, and of each type of its values

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "OwnFields":
        rows = [({"tools": problem.tools} if problem.tools else {}) | problem.own_fields for problem in problems]
        first = rows[0] if rows else {}
        shared = {name: value for name, value in first.items() if all(row.get(name) == value for row in rows)}
        examples = {(name, type(value), value == "auto"): {name: value} for row in rows for name, value in row.items()}
        return cls(shared, [example for (name, *_), example in examples.items() if name not in shared])


class CellDeployment:
    """It has either a `request` or an `obstacle`."""

    def __init__(self, scores: Scores, cell: Cell, server: Server, own_fields: OwnFields) -> None:
        settings, rule = scores.settings, scores.rules[cell.rule].with_setting(cell.setting)
        model = self._model = settings.model
        self._scores, self._settings, self._cell, self._rule = scores, settings, cell, rule
        self.server, self.opening = server, _opening(settings)
        self._own_fields, self._varying_fields = own_fields
        self.texts = rule.texts(cell.thinking_budget)  # its own "prompt" and "system", if it has any
        self.injected = None  # all that it injects where it cuts the thinking
        if not model.by_usage and (cell.thinking_budget is not None or rule.probing):
            self.injected = settings.injected_text(rule)
        marker = model.closing_marker
        self.setup = Setup(model.name, model.think_start, marker, self.injected or marker, model.think_end is not None)
        # A server takes what a request leaves out from its own defaults, or from the model's files.
        options = {name: value for name, value in settings.sampling.items() if value is not None}
        self.sampling = server.sampler.needed_fields(options, settings.unapplied_sampling, only_given=model.by_usage)

        self.budget_fields: BudgetFields | None = None  # the server's own, if they hold the cell's thinking budget
        self.notes: list[Note] = []
        self.request: Json | None = None
        self.obstacle: Inexpressible | None = None
        try:
            self.request = self._request()
        except Inexpressible as obstacle:
            self.obstacle = obstacle

    @property
    def startup_sequence(self) -> str | None:
        """The injected sequence that the server must be started with, since the request cannot carry it."""
        fields = self.budget_fields
        return self.injected if fields and not fields.sentence and not self.obstacle else None

    @property
    def _is_untouched(self) -> bool:
        """Whether it is the unlimited cell of a rule that only thinklab has, which any server can give."""
        rule = self._rule
        return rule.method is Method.NAMED_RULE and self._cell.thinking_budget is None and not rule.always_acts

    def _request(self) -> Json:
        server, rule = self.server, self._rule
        self._check_text_forks()
        for fields in self._varying_fields:
            server.check_fields(fields)
        if rule.probing and rule.probing.needs_function:
            raise Inexpressible("no request can carry your function, though model.generate(rule=...) takes it")
        if rule.prompt_only:
            cell_request = self._by_prompt()
        elif server.takes_rules:
            cell_request = self._by_name()
        else:
            check_markers(self._settings, server)
            cell_request = self._by_fields() if rule.thinks else self._by_template_switch()
        request = {name: value for name, value in server.request_for(cell_request).items() if value != _UNCAPPED}
        request |= {name: value for name, value in self.sampling.items() if name not in server.dropped_fields}
        if extra_body := self._model.extra_body:
            if server.name != self._model.backend:
                names = ", ".join(dotted(extra_body))
                raise Inexpressible(f"the run sent extra_body ({names}), which holds only for its own server")
            return merged(extra_body, request)
        return request

    def _as_measured(self, rule: Rule) -> CellRequest:
        cell, settings, model, opening = self._cell, self._settings, self._model, self.opening
        max_tokens = _UNCAPPED if settings.max_tokens is None else settings.max_tokens
        if settings.max_tokens is not None and model.context:  # Some servers refuse what the context cannot hold.
            max_tokens = min(max_tokens, model.context - settings.longest_prompt)
        request = rule.cell_request(
            cell.thinking_budget, cell.response_budget, max_tokens, model.closing_marker, settings.chat_template_kwargs
        )
        request = replace(request, own_fields=self._own_fields)
        if opening is None:
            return replace(request, open_prompt_tokens=None)
        return replace(request, open_prompt_tokens=opening.inside, xml_tool_calls=opening.xml_tool_calls)

    def _by_prompt(self) -> CellRequest:
        """A level goes the way that it went in the run, where the server allows that."""
        server, level, request = self.server, self._rule.level, self._as_measured(self._rule)
        if self._cell.response_budget is not None and server.takes_response_budget(request):
            check_markers(self._settings, server)
        if self._model.by_chat or (USUAL_FIELD in level and not server.takes_template_arguments):
            if level and server.name != self._model.backend:
                text = f"The level was not measured on {server.title}."
                self.notes.append(Note("level_not_measured", text, "Check that it passes the level to the model."))
            return request
        if USUAL_FIELD in level and not server.takes_rules:
            text = f"Some servers read {USUAL_FIELD} only as a field of the request itself."
            remedy = "Check that the level changes the length of the thinking on yours."
            self.notes.append(Note("level_in_template", text, remedy))
        return replace(request, template_arguments={**request.template_arguments, **nested(level)}, level={})

    def _by_name(self) -> CellRequest:
        """For a server that takes any rule."""
        rule = self._rule
        if rule.method is Method.NAMED_RULE and not self._is_untouched:
            text = "Only thinklab serve and model.generate take this rule. Other servers have no such field."
            self.notes.append(Note("own_server_only", text, "Name yours with server= to get a cell that it can hold."))
        if rule.probing and rule.takes_probes:
            named = rule.probing.answer_kind or self._settings.probed_kind
            kinds = sorted({named or problem.kind for problem in self._scores.problems.values()})
            if len(kinds) == 1:  # a server would otherwise guess it from the prompt
                rule = rule.for_answer_kind(kinds[0])
            else:
                text = f"Add each question's kind to the rule as answer_kind: {' or '.join(map(repr, kinds))}."
                self.notes.append(Note("answer_kinds", text))
        if rule.injects_models_sequence and self.injected:
            self.budget_fields = self.server.budgets[0]
        return self._as_measured(rule)

    def _by_template_switch(self) -> CellRequest:
        """Raises unless the chat template is known to turn the thinking off."""
        server, opening, request = self.server, self.opening, self._as_measured(self._rule)
        if opening and server.takes_template_arguments:
            request = replace(request, template_arguments={**request.template_arguments, **opening.off_arguments})
        if self._model.think_end is None or self._model.by_chat:  # There is no thinking, or this request was measured.
            return request
        if opening is None:
            raise Inexpressible(
                f"the run does not record whether its chat template reads enable_thinking. {_REPEAT_THE_CALL}"
            )
        if opening.off_word:
            raise Inexpressible(f"this model has no field for it: your client must add {opening.off_word} to a message")
        if opening.off_arguments and not server.takes_template_arguments:
            raise Inexpressible(f"{server.title} takes no arguments for the chat template")
        if not opening.has_switch:
            raise Inexpressible(
                f"the chat template ignores enable_thinking, so on {server.title} the model would think in full. Your "
                f"client must apply the template, add {opening.off_suffix!r}, and send that to /v1/completions"
            )
        if opening.off_suffix:
            text = f"The cell's prompts ended in {opening.off_suffix!r}, which the chat template itself does not add."
            self.notes.append(Note("off_suffix", text))
        return request

    def _by_fields(self) -> CellRequest:
        """For a server with its own fields for a thinking budget."""
        server, rule, request = self.server, self._rule, self._as_measured(self._rule)
        is_foreign = rule.method is Method.BUDGET_FIELD and not rule.always_acts and not server.fields_for(rule.kind)
        if self._cell.thinking_budget is None:  # Where nothing is cut, all such rules do the same.
            return replace(request, method=Method.PROMPT) if is_foreign or self._is_untouched else request
        if is_foreign:
            rule = Rule(server.default_rule)
            budget = self._translate(self._cell.thinking_budget, rule)
            request = replace(request, rule=rule.to_json(), thinking=budget, stop_sentence=None, inject=None)

        fields = self.budget_fields = server.fields_for(rule.kind)
        if fields:
            self._check_sequence(rule, fields, request)
        if self.injected and (isinstance(request.inject, tuple) or (fields and fields.has_own_sentence)):
            request = replace(request, stop_sentence=None, inject=self.injected)
        if request.method is Method.TWO_CALLS:
            text = f"The {request.kind} rule takes two calls, and only thinklab serve makes them for you."
            remedy = (
                f"Elsewhere, leave out {TWO_CALLS} and send {FIRST_LIMIT} as max_tokens. If the thinking is still open "
                f"then, add {APPEND}. If the output has not ended, continue the prompt and the output on "
                "/v1/completions."
            )
            self.notes.append(Note("two_calls", text, remedy))
        elif request.rule.get("line_break") or request.rule.get("count_prompt"):
            text = "The server's processor must treat line_break and count_prompt as this rule does."
            self.notes.append(Note("processor_options", text))
        return request

    def _check_text_forks(self) -> None:
        """A fork that was sent as text was split again. Only a marker is sure to keep apart from what precedes it."""
        model, server = self._model, self.server
        swept_on = server_of_run(model.backend, model.budget_field, self._settings.observed)
        if swept_on is None or not swept_on.forks_as_text or model.by_chat or server.name == swept_on.name:
            return
        if not self.setup.sequence.startswith(self.setup.marker):
            raise OtherEnding(
                f"{swept_on.title} took each cut as text, and may have split {self.injected!r} otherwise than "
                f"{server.title} does. Sweep through that server, or on a local model"
            )

    def _check_sequence(self, rule: Rule, fields: BudgetFields, request: CellRequest) -> None:
        """Raises if the server cannot be made to inject the cell's sequence."""
        title, sequence, marker = self.server.title, self.setup.sequence, self.setup.marker
        fields.check_sequence(self.setup)
        if rule.counting and rule.counting.marker_last and not sequence.endswith(marker):
            raise OtherEnding(f"{title} cannot inject the sequence {sequence!r}. {self._sweep_its_rule}")
        ending = fields.ending(request)
        was_measured_there = self._model.by_chat and self._model.backend == self.server.name
        if ending != marker and not sequence.endswith(ending) and not was_measured_there:
            raise Inexpressible(
                f"with this chat template, {title} ends all that it injects in {ending!r}, and the cell had "
                f"{sequence!r}. Give the rule an inject= with that ending"
            )

    # A cell of one rule on a server that follows another

    @property
    def _sweep_its_rule(self) -> str:
        rules = f"rules=[{self.server.default_rule!r}]"
        return f"To measure the server's own rule, repeat the sweep with {rules}, which reuses the trunks"

    def _translate(self, budget: int, servers_rule: Rule) -> int:
        """The budget of the server's rule that cuts at the same token. A note says how well the two match."""
        title, model, sequence, advice = self.server.title, self._model, self.injected, self._sweep_its_rule
        ours, theirs = self._rule.counting, servers_rule.counting
        if ours is None or theirs is None:
            raise Inexpressible(f"{title} has no thinking budget")
        is_bare = sequence == model.closing_marker
        if not is_bare and not (sequence and theirs.allows(sequence, model.closing_marker)):
            raise OtherEnding(f"{title} cannot inject the sequence {sequence!r}. {advice}")
        template_opens = self.opening and self.opening.opened
        if ours.scans != theirs.scans and not template_opens and _prompts_leave_opener(self._settings):
            raise OtherEnding(f"the prompts leave a {model.think_start} open, and only vLLM counts from it. {advice}")
        translated, match = self._same_cut(budget, ours, theirs)
        if ours.scans != theirs.scans and str(sequence).startswith("\n") and translated <= 1:
            raise Inexpressible("the cut follows the thinking's first line break, which vLLM does not inject again")

        text = f"The cell was measured under the {self._rule.kind} rule, and {title} follows the "
        text += f"{servers_rule.kind} rule. {match}."
        if cases := _differing_cases(ours, theirs, model.think_start, is_bare=is_bare):
            text += f" The two also differ where {', or where '.join(cases)}."
        self.notes.append(Note("translated", text, f"{advice}."))
        return translated

    def _same_cut(self, budget: int, ours: Counting, theirs: Counting) -> tuple[int, str]:
        """The server's budget, and a sentence on how it fits."""
        opening, opener = self.opening, self._model.think_start
        has_sentence = ours.sentence_inside and self.injected != self._model.closing_marker
        count_alike = (ours.counts_opener, ours.counts_prompt) == (theirs.counts_opener, theirs.counts_prompt)
        if count_alike and not has_sentence:
            return budget, "Both count the same tokens"
        if opening is None:
            raise Inexpressible(
                "the run does not record how its prompts end, so the server's cut could be a token or two off. "
                + _REPEAT_THE_CALL
            )
        our_offset, their_offset = (side.offset(opening.state, opening.marker_tokens[0]) for side in (ours, theirs))
        translated = (self._tokens_before_sentence() if has_sentence else max(budget + our_offset, 0)) - their_offset
        if translated < 0:
            raise Inexpressible(
                f"the cell cuts before {opener} is written, and the server only after it. {self._sweep_its_rule}"
            )
        match = f"Its budget of {translated:,} cuts at the same token as the cell's {budget:,}"
        if not opening.opened and ours.counts_opener != theirs.counts_opener:
            match += f" in every output that begins with {opener}"
        return translated, match

    def _tokens_before_sentence(self) -> int:
        """The thinking tokens of the cell's cut rows, which depend on the length of its stop sentence."""
        scores = self._scores
        cut = (scores.group == scores.cells.index(self._cell)) & scores.equals("thinking_end", "budget")
        lengths = np.unique(scores.column("thinking_tokens")[cut])
        if len(lengths) != 1:
            raise Inexpressible(
                f"its stop sentence lies inside the budget, and no row shows where. {self._sweep_its_rule}"
            )
        return int(lengths[0])


def check_markers(settings: RunSettings, server: Server) -> None:
    """Raises if the server cannot find the model's thinking."""
    model, opening = settings.model, _opening(settings)
    if server.takes_rules or model.think_end is None or settings.traces.imported:
        return
    if model.think_start is None:
        raise Inexpressible(f"{server.title} knows no text marker such as {model.think_end!r}")
    single_tokens = opening is None or max(opening.marker_tokens) <= 1
    server.check_markers(model.think_start, model.think_end, single_tokens=single_tokens)


def _opening(settings: RunSettings) -> Opening | None:
    return Opening(**settings.opening) if settings.opening else None


def _prompts_leave_opener(settings: RunSettings) -> bool:
    """Whether the texts that come with every question hold an opening marker that is not closed."""
    texts = settings.system, *(turn.get("content") for turn in settings.shots), settings.prompt
    joined, model = "".join(str(text) for text in texts if text), settings.model
    return model.think_start is not None and joined.rfind(model.think_start) > joined.rfind(model.closing_marker)


def _differing_cases(ours: Counting, theirs: Counting, opener: str | None, *, is_bare: bool) -> list[str]:
    cases = []
    if ours.limit_operator != theirs.limit_operator:
        cases.append("the model writes EOS inside its thinking")
        if not is_bare:
            cases.append("it closes by itself exactly at the budget")
    if ours.whole_characters != theirs.whole_characters:
        cases.append("the cut falls inside a character")
    if ours.scans != theirs.scans:
        cases.append(f"a question or the thinking holds another {opener}")
        if not is_bare:
            cases.append("the cut follows a token with which the sequence begins")
    return cases
