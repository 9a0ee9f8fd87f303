"""The settings that a run records, with types. `run.json` and `run.settings` hold the same as plain JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from thinklab.budgets.formats import Format, format_of
from thinklab.budgets.rules import Rule
from thinklab.chat.model import BY_CHAT
from thinklab.grading.kinds import KINDS
from thinklab.grading.metrics import ACCURACY
from thinklab.grading.pool import GradingPool


@dataclass(frozen=True)
class ModelSettings:
    name: str = ""
    think_start: str | None = None
    think_end: str | None = None
    response_wrapper: list[str] = field(default_factory=list)
    injected_ids: list[int] = field(default_factory=list)
    own_padding: list[str] = field(default_factory=list)  # the white space that it writes around its closing marker
    sequence_given: bool = False  # `injected_ids` are a `think_truncate_prompt`
    address: str | None = None  # of its server
    extra_body: dict[str, Any] = field(default_factory=dict)
    context: int | None = None
    requests: str | None = None
    backend: str | None = None  # of the local engine, or the name of a server
    lifts_budget: bool = False  # the server had a default thinking budget for it
    unlisted_context: int = 0  # tokens that the server lists in its context, but does not have
    by_usage: bool = False  # there was no tokenizer: a service gave the texts and their lengths
    budget_field: str | None = None  # in which that service took the thinking budget

    @property
    def markers(self) -> tuple[str | None, str | None]:
        return self.think_start, self.think_end

    @cached_property
    def format(self) -> Format:
        first, last = self.response_wrapper or ("", "")
        format_ = format_of(self.think_start, self.think_end, (first, last))
        before, after = self.own_padding or format_.padding
        return replace(format_, padding=(before, after))

    @property
    def closing_marker(self) -> str:
        return self.think_end or "</think>"

    @property
    def by_chat(self) -> bool:
        """Whether the server itself held the budgets, so that it injected what it was started with."""
        return self.requests == BY_CHAT


@dataclass(frozen=True)
class DatasetSettings:
    name: str = ""
    hash: str | None = None


@dataclass(frozen=True)
class LogSettings:
    """Of the log whose outputs are the run's trunks."""

    name: str = ""
    models: list[str] = field(default_factory=list)
    imported: bool = False  # False for a sweep that has forked an imported run
    whole_prompts: bool = True


@dataclass(frozen=True)
class Settings:
    """What is missing has its default: a bare table of samples has no settings, and a log has few."""

    json: dict[str, Any] = field(default_factory=dict)  # all that is stored, also what no code reads
    model: ModelSettings = ModelSettings()
    dataset: DatasetSettings = DatasetSettings()
    traces: LogSettings = LogSettings()
    sampling: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    system: str | None = None
    prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    template_date: str | None = None
    shots: list[dict[str, Any]] = field(default_factory=list)
    grader: str = "auto"
    answer_kind: str | None = None  # that early exits probe for, or "auto". A new grader does not change it
    metric: str = ACCURACY.name
    note: str | None = None
    longest_prompt: int = 0
    logprobs: bool = False
    signals: Mapping[str, Any] = field(default_factory=dict)  # by label, the `Identity` of an early exit's function
    injected: Mapping[str, str] = field(default_factory=dict)  # by label, where a rule does not spell out its text
    opening: Mapping[str, Any] = field(default_factory=dict)  # the fields of an `Opening`; format version 1 lacks them
    unapplied_sampling: list[str] = field(default_factory=list)  # options that the model's own files turn on
    observed: list[str] = field(default_factory=list)  # what a service showed of itself during the run

    @classmethod
    def of(cls, json: dict[str, Any]) -> "Settings":
        parts = {"model": ModelSettings, "dataset": DatasetSettings, "traces": LogSettings}
        typed = {name: _typed(part, json.get(name) or {}) for name, part in parts.items()}
        return _typed(cls, json | typed | {"json": json})

    @property
    def date(self) -> str | None:
        """The day that the chat template printed, if it prints one."""
        return self.template_date and self.template_date.partition("T")[0]

    @property
    def probed_kind(self) -> str | None:
        """The kind of answer that probes ask for unless their rule names one. None is each problem's own."""
        kind = self.answer_kind or self.grader
        return kind if kind in KINDS else None

    def updated(self, **json: Any) -> "Settings":
        return self.of(self.json | json)

    def observing(self, facts: Mapping[str, str]) -> "Settings":
        """With those of a service's facts that are new, and their notes."""
        new = {name: note for name, note in facts.items() if name not in self.observed}
        note = ". ".join(filter(None, (self.note, *new.values())))
        return self.updated(observed=[*self.observed, *new], note=note) if new else self

    def graded_by(self, pool: GradingPool) -> "Settings":
        kept = {name: value for name, value in self.json.items() if name not in ("metric", "judge")}
        return self.of(kept | {"grader": pool.name} | pool.grader.recorded())

    def injected_text(self, rule: Rule) -> str | None:
        """All that `rule` injects at the budget. None if that is nothing, or if the run does not know its text."""
        return self.injected.get(rule.label) or rule.mechanism.injected_text(rule, self.model.closing_marker)


def _typed(cls: Any, values: Mapping[str, Any]) -> Any:
    return cls(**{each.name: values[each.name] for each in fields(cls) if values.get(each.name) is not None})
