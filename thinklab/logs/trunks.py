"""Logged outputs as the trunks of a run, and the cells that they hold with no model."""

import hashlib
import json
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from thinklab.budgets.markers import PromptState
from thinklab.budgets.policy import Policy
from thinklab.budgets.trace import Trace
from thinklab.chat.prompts import Chat
from thinklab.datasets.credentials import without_credentials
from thinklab.datasets.problems import Dataset, Problem, Scalar
from thinklab.errors import InputError
from thinklab.grading.kinds import KINDS, grade_quickly
from thinklab.logs.first_answer import first_mention
from thinklab.runs.record import FIRST_ANSWER, TRUNK, Branch, Record
from thinklab.runs.settings import Settings

INSIDE, BEFORE, NO_THINKING = PromptState(opened=True), PromptState(), PromptState(closed=True)
_APART = "\ufdd0"  # a noncharacter, which no real text has


class Trunk(NamedTuple):
    tokens: "array[int]"  # with a final EOS, unless the output was logged cut
    start: PromptState  # where its first token stands to the thinking block
    columns: dict[str, Scalar]  # for `run.samples`
    prompt_tokens: int | None = None


def as_mention(text: str, marker: str) -> str:
    """The text with each marker in it broken up, so that `encode_output` gives it as ordinary text."""
    return text.replace(marker, marker[:1] + _APART + marker[1:].replace("<", "<" + _APART))


def encode_output(chat: Chat, text: str) -> "array[int]":
    """The tokens of a text, in which a marker of one token is that token whatever stands beside it."""
    markers = chat.markers
    assert markers is not None
    if _APART in text:
        if markers.end.id is None:  # a marker of several tokens is found by its bytes, so these must differ
            return encode_output(chat, text.replace(_APART, "\u2060"))
        return sum((encode_output(chat, part) for part in text.split(_APART)), array("i"))
    for marker in (markers.end, markers.start):
        if marker and marker.id is not None and marker.text in text:
            first, *others = text.split(marker.text)
            tokens = encode_output(chat, first)
            for part in others:
                tokens += array("i", marker.ids) + encode_output(chat, part)
            return tokens
    ids = chat.vocabulary.encode(text)
    exact = b"".join(chat.vocabulary.pieces(ids)) == text.encode()
    return array("i", ids if exact else chat.vocabulary.encode_fragment(text))  # which takes twice as long


@dataclass(frozen=True)
class Logs:
    """A trunk for each logged sample, in the tokens of `chat`."""

    chat: Chat
    data: Dataset
    trunks: dict[str, list[Trunk]]  # by problem id
    source: dict[str, Any]  # what the run records of the log
    grader: str
    system: str | None = None  # the system turn that all the prompts share

    def __iter__(self) -> Iterator[Trunk]:
        return (trunk for trunks in self.trunks.values() for trunk in trunks)

    @property
    def counts(self) -> dict[str, int]:
        return {problem_id: len(trunks) for problem_id, trunks in self.trunks.items()}

    @property
    def longest(self) -> int:
        return max(len(trunk.tokens) for trunk in self)

    @property
    def longest_reply(self) -> int:
        return max(len(trace.tokens) - trace.close.end if trace.close else 0 for trace in map(self.cut, self))

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for problem_id, trunks in sorted(self.trunks.items()):
            for trunk in trunks:
                digest.update(json.dumps([problem_id, trunk.start, trunk.tokens.tolist()]).encode())
        return digest.hexdigest()

    def amend(self, settings: Settings) -> Settings:
        """A run's settings, with where its trunks came from and what must be said beside its figures."""
        cut = sum(trunk.tokens[-1] not in self.chat.eos for trunk in self if trunk.tokens)
        models, total = self.source["models"], sum(self.counts.values())
        note = "Logged traces" + (f" of {len(models)} models, pooled" if len(models) > 1 else "")
        note += f". {cut:,} of {total:,} were logged cut, and stay cut under any larger budget" if cut else ""
        traces = self.source | {"hash": self.digest, "outputs": total, "cut": cut}
        if self.source.get("imported"):  # how the outputs were made is not known, and is not the tokenizer's default
            model = settings.json["model"] | {"context": None}
            settings = settings.updated(sampling=None, max_tokens=None, seed=None, model=model)
        return settings.updated(traces=traces, note=". ".join(filter(None, [settings.note, note])))

    def record(self, problem: Problem, sample: int, seed: int) -> Record:
        """A record that holds the logged trunk alone."""
        trunk = self.trunks[problem.id][sample]
        tokens = trunk.tokens.tolist()
        branch = Branch(TRUNK, 0, 0, tokens, self.chat.vocabulary.pieces(tokens))
        columns = trunk.columns | {FIRST_ANSWER: self._first_answer(problem, trunk, branch.pieces)}
        return Record(problem.id, sample, seed, [branch], logged=without_credentials(columns))

    def cut(self, trunk: Trunk, thinking: int | None = None, response: int | None = None) -> Trace:
        """A trunk under the truncate rule, which only ever takes tokens away."""
        chat, tokens = self.chat, trunk.tokens[:thinking].tolist()
        policy = Policy(chat.vocabulary, chat.markers, chat.eos, len(tokens), response, turns=chat.turns)
        trace = Trace(replace(policy, thinks=not trunk.start.closed, opened=trunk.start.opened))
        trace.take(tokens)
        return trace

    def _first_answer(self, problem: Problem, trunk: Trunk, pieces: list[bytes]) -> int | None:
        outcome, markers = self.cut(trunk).outcome(), self.chat.markers
        kind = self.grader if self.grader in KINDS else problem.kind
        reply = (markers.format.lead if markers else "") + outcome.graded_reply
        answer = None
        with suppress(InputError):  # a gold that only the user's own grader can read
            answer = grade_quickly(reply, problem.answer, kind, outcome.finish_reason != "stop").predicted
        if answer is None or outcome.reopened:
            return None
        pieces = pieces[: outcome.close_at]
        thinking = b"".join(pieces).decode(errors="ignore")
        if (end := first_mention(thinking, answer, kind)) is None:
            return None
        return bisect_left(list(accumulate(map(len, pieces))), len(thinking[:end].encode())) + 1
