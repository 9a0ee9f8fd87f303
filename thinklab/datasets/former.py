"""How thinklab 0.1.0 read a table, so that the runs which it made of one can still be continued.

It joined no passages, knew no conversations, and took every row without options for maths. Do not improve this.
"""

import warnings

from thinklab.datasets import options as choice
from thinklab.datasets.columns import Table
from thinklab.datasets.tables import Layout, key
from thinklab.grading.choice import choice_gold
from thinklab.grading.kinds import KINDS

FORMER_KINDS = frozenset(("", "math", "choice", "exact"))


def former_texts(
    table: Table, layout: Layout, kind: str | None, ids: list[str], seed: int
) -> list[tuple[str, str, str]]:
    """Return each row's question, answer and kind. Raises InputError where the table was refused."""
    question = table.find("question", layout.question, table.names)
    with warnings.catch_warnings(action="ignore"):
        table.drop_total(question)
    others = [each for each in table.names if each != question]
    listed, distractors = choice.columns_of(table, others, layout)
    answer = table.find("answer", layout.answer, [each for each in others if each not in listed])
    questions, answers = table.texts(question, "question"), [text.strip() for text in table.texts(answer, "answer")]
    if listed and len(key(listed[0])) == 1 and kind != "choice" and not any(map(choice_gold, answers)):
        listed = []
    columns = [answer, *distractors] if distractors else listed
    options = table.each("the row", lambda row: choice.read_options(row, columns) if columns else [])
    for at in range(len(ids) if distractors else 0):
        options[at], answers[at] = choice.shuffled(options[at], ids[at], seed)
    column = table.kind_column()
    stated = [table.stated_kind(row, column) for _, row in table.rows]
    stated = [kind or own for own in (stated if FORMER_KINDS.issuperset(stated) else [""] * len(stated))]
    kinds = [own or ("choice" if each else "math") for own, each in zip(stated, options, strict=True)]
    if lettered := [at for at, each in enumerate(options) if each and kinds[at] == "choice"]:
        entries = [(table.rows[at][0], answers[at], options[at]) for at in lettered]
        letters = choice.answer_letters(entries, table.name, key(answer) in ("answerindex", "answeridx"))
        for at, letter in zip(lettered, letters, strict=True):
            answers[at] = letter
    golds = table.each("the answer", lambda _, text, own: KINDS[own].read_gold(text), answers, kinds)
    return list(zip(map(choice.with_options, questions, options), golds, kinds, strict=True))
