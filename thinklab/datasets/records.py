"""Make problems of rows, whatever source they came from."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from string import ascii_uppercase
from typing import Any

from thinklab.datasets import context, golds
from thinklab.datasets import options as choice
from thinklab.datasets.columns import Table
from thinklab.datasets.conversations import Conversation, is_conversation, read_conversation, with_question
from thinklab.datasets.problems import Problem
from thinklab.datasets.tables import USUAL_NAMES, Layout, candidates, is_blank, key
from thinklab.datasets.values import Written, as_text
from thinklab.grading.choice import choice_gold
from thinklab.grading.kinds import KINDS

_SURE_ANSWERS = " ".join(USUAL_NAMES["answer"][:2]).split()
_CONVERSATIONS = ("messages", "conversation", "conversations")


def to_problems(
    rows: Sequence[tuple[str, Any]],
    name: str,
    layout: Layout,
    *,
    kind: str | None = None,
    seed: int = 0,
    metadata: Mapping[str, str] | None = None,
) -> list[Problem]:
    """Return a problem for each row. `metadata` maps the columns to keep to their new names; None keeps all.

    The column of the questions may hold lists of messages. With `kind="open"` there need be no column of answers.
    """
    return _Reading(rows, name, layout, kind, seed).problems(metadata)


def _is_answer(layout: Layout, name: str, value: dict[str, Any]) -> bool:
    """Whether an object in a row is its gold, and so is not to be split into columns."""
    if layout.answer is not None:
        return isinstance(layout.answer, str) and bool(candidates("answer", [name], layout.answer))
    return golds.is_gold_object(name, value)


class _Reading:
    """Finds the role of each column, and then reads them."""

    def __init__(self, rows: Sequence[tuple[str, Any]], name: str, layout: Layout, kind: str | None, seed: int) -> None:
        self._layout, self._kind, self._seed = layout, kind, seed
        table = self._table = Table(rows, name, partial(_is_answer, layout))
        self._repeated: str | None = None  # a column that holds one of the conversation's turns again
        self._question = self._question_column()
        table.drop_total(self._question)
        self._others = [each for each in table.names if each != self._question]
        self._kind_column = table.kind_column()
        self._stated = [kind or table.stated_kind(row, self._kind_column) for _, row in table.rows]
        self._listed, self._distractors = choice.columns_of(table, self._others, layout)
        if not self._listed and (answers := choice.answers_beside_label(table, layout)):
            self._listed = answers
        has_ids = layout.id is not None or candidates("id", self._others)
        self._id = table.find("id", layout.id, table.names) if has_ids else None
        self.ids = table.ids(self._id)

    def problems(self, metadata: Mapping[str, str] | None) -> list[Problem]:
        table = self._table
        conversations = table.each(table.subject(self._question, "question"), self._conversation)
        answer = self._answer_column(any(each.reply for each in conversations))
        replies = ((each.reply or "").rpartition("</think>")[2] for each in conversations)
        options, values = self._options(answer, table.values(answer) if answer else list(replies))
        usual = self._usual_kind(answer, values, options)
        kinds = [own or ("choice" if each else usual) for own, each in zip(self._stated, options, strict=True)]
        answers = self._golds(answer, values, options, kinds)

        used = {self._question, self._repeated, answer, self._id, self._kind_column, *self._listed, *self._distractors}
        spare = [each for each in table.names if each not in used]
        passages = context.passage_columns(table, spare, self._layout.context)
        if self._listed and self._layout.context is None and not passages:
            passages = context.reading_text(table, spare, self._question)
        turns = context.turn_columns(table, spare)

        def asked(row: dict[str, Any], conversation: Conversation, own: choice.Options) -> Conversation:
            question = conversation.question
            question = context.with_passages(question, row, passages) if passages else question
            if is_blank(question):
                raise ValueError("has no question. Fill it in, or remove the row")
            if not (passages or turns or own):
                return conversation
            messages = with_question(conversation.messages, choice.with_options(question, own))
            return Conversation(context.with_turns(messages, row, turns), None)

        conversations = table.each("the row", asked, conversations, options)
        if self._layout.context is None and metadata is None:
            texts = ["\n".join(turn["content"] for turn in each.messages) for each in conversations]
            unused = [each for each in spare if each not in (*passages, *turns)]
            context.refuse_unused_text(table, unused, passages, texts)
        extra, data = table.metadata({*used, *passages}, metadata), table.data(used)
        return [
            Problem(id_, each.question, *own, messages=each.messages if len(each.messages) > 1 else [], data=fields)
            for id_, each, fields, *own in zip(self.ids, conversations, data, answers, kinds, extra, strict=True)
        ]

    def _question_column(self) -> str:
        """A conversation is preferred to a column that repeats just one of its turns."""
        table = self._table
        found = table.find("question", self._layout.question, table.names)
        for name in table.names if self._layout.question is None else ():
            if name != found and key(name) in _CONVERSATIONS and all(map(is_conversation, table.values(name))):
                with suppress(ValueError):
                    turns = [read_conversation(value).messages for value in table.values(name)]
                    repeats = (
                        any(str(text or "").strip() in turn["content"] for turn in own)
                        for text, own in zip(table.values(found), turns, strict=True)
                    )
                    if any(len(own) > 1 for own in turns) and all(repeats):
                        self._repeated = found
                        return name
        return found

    def _conversation(self, row: dict[str, Any]) -> Conversation:
        if is_conversation(value := row.get(self._question)):
            return read_conversation(value)
        beside = is_blank(value) and any(key(name) == "instruction" and row.get(name) for name in self._others)
        return Conversation([{"role": "user", "content": "" if beside else as_text(value)}], None)

    def _answer_column(self, has_replies: bool) -> str | None:
        """None where the assistant's last turns are the golds, or where none are needed."""
        table, given = self._table, self._layout.answer
        among = [each for each in self._others if each not in self._listed]
        if given is not None:
            return table.find("answer", given, among)
        needed = any(KINDS[own].needs_gold if own else True for own in self._stated)
        plain = [each for each in among if dict not in map(type, table.values(each))]
        among = plain if candidates("answer", plain) else among  # objects are golds only where nothing else is
        if has_replies or not needed:
            among = [each for each in among if key(each) in _SURE_ANSWERS or (not has_replies and key(each) != "label")]
            if not candidates("answer", [each for each in among if not all(map(is_blank, table.values(each)))]):
                return None
        found = table.find("answer", None, among)
        if key(found) == "label" and not self._listed and golds.are_categories(table.values(found)):
            for other in candidates("answer", [each for each in among if each != found]):
                if key(other) == "solution" or golds.are_maths(table.values(other)):
                    return other
        return found

    def _options(self, answer: str | None, values: list[Any]) -> tuple[list[choice.Options], list[Any]]:
        """Each row's options, and its gold, which shuffled options change."""
        table = self._table
        if self._distractors and answer:
            options = table.each("the row", lambda row: choice.read_options(row, [answer, *self._distractors]))
            shuffled = [choice.shuffled(*each, self._seed) for each in zip(options, self.ids, strict=True)]
            return [each for each, _ in shuffled], [letter for _, letter in shuffled]
        lettered = (choice_gold(str(part)) for value in values for part in choice.several(value))
        if self._listed and len(key(self._listed[0])) == 1 and self._kind != "choice" and not any(lettered):
            self._listed = []  # columns a and b may as well be a sum's operands
        if not self._listed and answer and self._question.isdigit() and answer.isdigit():  # a table with no header
            between = table.names[table.names.index(self._question) + 1 : table.names.index(answer)]
            if len(between) > 1 and all(str(value) in list(ascii_uppercase[: len(between)]) for value in values):
                self._listed = between
        if not self._listed:
            return [[]] * len(values), values
        options = table.each("the row", lambda row: choice.read_options(row, self._listed))
        return [choice.without_tight_labels(each) for each in options], values

    def _usual_kind(self, answer: str | None, values: list[Any], options: list[choice.Options]) -> str:
        """The kind of the rows that state none and have no options."""
        own = [value for value, *others in zip(values, self._stated, options, strict=True) if not any(others)]
        free = ((is_blank(value) and not answer) or golds.is_free_text(value, is_reply=not answer) for value in own)
        if not own:
            return "math"
        if all(map(golds.is_structured, own)):
            return "json"
        if any(len(choice.several(value)) > 1 for value in own) and all(map(choice.are_letters, own)):
            return "choice"
        if 2 * sum(free) > len(own):
            return "open"
        if answer and key(answer) == "label" and golds.are_categories(own):
            if self._layout.answer is None:
                raise golds.doubtful_labels(self._table.name, answer, own[0])
            return "exact"
        return "math"

    def _golds(
        self, answer: str | None, values: list[Any], options: list[choice.Options], kinds: list[str]
    ) -> list[str]:
        table = self._table
        subject = table.subject(answer, "answer") if answer else "the answer (the assistant's last turn)"

        def parts(_: dict[str, Any], value: Any, kind: str) -> list[str]:
            if KINDS[kind].verbatim:
                return [golds.gold_text(value, required=KINDS[kind].needs_gold)]
            if kind == "math" and isinstance(value, Written) and value.text.endswith(".0"):  # as pandas saves 23
                return [value.text.removesuffix(".0")]
            return [as_text(part).strip() for part in (choice.several(value) if kind == "choice" else [value])]

        answers = table.each(subject, parts, values, kinds)
        lettered = [
            (at, n)
            for at, each in enumerate(options)
            if each and kinds[at] == "choice"
            for n in range(len(answers[at]))
        ]
        if lettered:
            entries = [(table.rows[at][0], answers[at][n], options[at]) for at, n in lettered]
            from_zero = key(answer or "") in ("answerindex", "answeridx")
            for (at, n), letter in zip(lettered, choice.answer_letters(entries, table.name, from_zero), strict=True):
                answers[at][n] = letter

        def gold(_: dict[str, Any], own: list[str], kind: str) -> str:
            text = ", ".join(sorted(own))
            if not KINDS[kind].verbatim and golds.is_code(text):
                return text
            return KINDS[kind].read_gold(text)

        found = table.each("the answer", gold, answers, kinds)
        if "math" in kinds:
            golds.refuse_doubtful_numbers(table, found)
        return found
