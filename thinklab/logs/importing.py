"""From a log's outputs to trunks: their markers, whether they were cut, and what else their rows say."""

import dataclasses
import os
import warnings
from collections import Counter
from typing import Any

from thinklab.budgets.formats import KNOWN_FORMATS, RESPONSE_TAGS
from thinklab.budgets.quoted import used_spans
from thinklab.chat.files import ModelFiles
from thinklab.chat.prompts import Chat, load_chat
from thinklab.datasets.problems import Dataset, Problem, Scalar
from thinklab.datasets.values import as_metadata
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.kinds import AUTO
from thinklab.logs.entries import Entry
from thinklab.logs.grouping import Grouped
from thinklab.logs.joining import Joiner, with_headers
from thinklab.logs.outputs import Output
from thinklab.logs.trunks import BEFORE, INSIDE, NO_THINKING, Logs, Trunk, encode_output

_NO_CONTEXT = 2**31 - 1
_READING = {"reading": 2}  # recorded, so that a comparison with a first-format import names the difference
_DRIFT = 500  # text that is tokenised again comes out shorter by up to one token in this many


def open_tokenizer(tokenizer: Any, revision: str | None, think_start: str | None, think_end: str | None) -> Chat:
    """The tokenizer of a model or of its files, with the log's markers and no limit on the context."""
    if isinstance(getattr(tokenizer, "chat", None), Chat):
        if revision is not None:
            raise InputError("revision= is for a tokenizer that is given by its hub id", "revision")
        chat = tokenizer.chat
    elif isinstance(tokenizer, str | os.PathLike):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ThinklabWarning)  # about sampling, of which there is none
            chat = load_chat(ModelFiles(tokenizer, revision), _NO_CONTEXT)
    else:
        raise InputError(f"tokenizer must be 'demo', a folder, a hub id or a model, not {tokenizer!r:.80}", "tokenizer")
    is_named = think_start is not None or think_end is not None
    if chat.markers is None or is_named:
        think_start = "<think>" if think_start is None and think_end in (None, "</think>") else think_start
        chat = chat.with_markers(think_start, think_end)
    return dataclasses.replace(chat, context=_NO_CONTEXT, guessed=not is_named)


def _as_logged(chat: Chat, outputs: list[Output]) -> Chat:
    """The tokenizer may be another model's. Where no output has its markers, the outputs' own format is taken."""
    assert chat.markers is not None
    own = chat.markers.format
    if chat.guessed and not any(output.reasoning or own.closing.search(output.text) for output in outputs):
        texts = [with_headers(output.text) for output in outputs]
        closes, seen = max(
            ((sum(bool(used_spans(text, known.closing)) for text in texts), known) for known in KNOWN_FORMATS),
            key=lambda counted: counted[0],
        )
        chat = chat.with_markers(seen.start, seen.end) if closes else chat
    assert chat.markers is not None
    own = chat.markers.format
    closed = (output.text for output in outputs if output.reasoning or own.closing.search(output.text))
    wrapped = [response.startswith(RESPONSE_TAGS[0]) for text in closed if (response := own.after_thinking(text)[0])]
    if any(own.wrapper) or 2 * sum(wrapped) <= len(wrapped):
        return chat
    markers = dataclasses.replace(chat.markers, format=dataclasses.replace(own, wrapper=RESPONSE_TAGS))
    return dataclasses.replace(chat, markers=markers)


def make_logs(name: str, grouped: Grouped, chat: Chat, max_tokens: int | None, grader: str) -> Logs:
    samples = [
        (problem, entry, output)
        for problem, entries in zip(grouped.problems, grouped.entries, strict=True)
        for entry in entries
        for output in entry.outputs
    ]
    chat = _as_logged(chat, [output for _, _, output in samples])
    joiner = Joiner(chat)
    texts = [joiner.whole(output) for _, _, output in samples]
    _require_thinking(name, texts, joiner)
    if grader == AUTO and grouped.lacks_golds:
        raise InputError(
            f"{samples[0][1].where} has no gold answer, like all the other rows. Name the golds with answer=, or give "
            "the problems with data=. If there are no golds, give kind='open' or a grader that needs none",
            "answer",
        )
    columns = _sample_columns([(problem, entry) for problem, entry, _ in samples])
    found: dict[int, Trunk] = {}
    models = list(dict.fromkeys(text.model for text in texts))
    for model in models:  # each has its own template and its own limit
        places = [at for at, text in enumerate(texts) if text.model == model]
        starts = Counter(joiner.start(texts[at]) for at in places)
        # An output with no marker is cut thinking where the template opens the block, and else an ordinary reply.
        bare = NO_THINKING if starts[BEFORE] and not starts[INSIDE] else INSIDE
        parsed = any(texts[at].reasoning for at in places)  # then a text that ended without any is a reply
        tokens = {at: encode_output(chat, texts[at].text) for at in places}
        unclosed = [len(tokens[at]) for at in places if not joiner.format.closing.search(texts[at].text)]
        longest = max(map(len, tokens.values()))
        apparent = longest if sum(_reaches(size, longest) for size in unclosed) > 1 else None
        for at in places:
            text, finish = texts[at].text, texts[at].finish
            replies = finish != "length" if parsed else finish == "stop" and not starts[INSIDE]
            start = joiner.start(texts[at]) or (NO_THINKING if replies else bare)
            if finish is None:
                replied = start is NO_THINKING or "".join(joiner.format.closing.split(text, maxsplit=1)[1:]).strip()
                limit = max_tokens or samples[at][1].max_tokens or apparent
                finish = "stop" if replied and not (limit and _reaches(len(tokens[at]), limit)) else "length"
            if finish == "stop":
                tokens[at].append(chat.eos[0])
            own = ({"model": model} if any(models) else {}) | columns[at]
            found[at] = Trunk(tokens[at], start, own, texts[at].prompt_tokens)

    named = [model for model in models if model]
    trunks: dict[str, list[Trunk]] = {}
    for at, (problem, _, _) in enumerate(samples):
        trunks.setdefault(problem.id, []).append(found[at])
    source = {"name": name, "models": named, "imported": True, "whole_prompts": grouped.whole_prompts}
    return Logs(
        chat, Dataset(grouped.problems, name, grouped.prompt), trunks, source | _READING, grader, grouped.system
    )


def _require_thinking(name: str, outputs: list[Output], joiner: Joiner) -> None:
    """A tool that strips the thinking leaves it in the outputs that were cut, so an opening marker proves nothing."""
    if any(output.reasoning or joiner.format.closing.search(output.text) for output in outputs):
        return
    if any(output.finish != "length" and not joiner.start(output) for output in outputs):
        raise InputError(
            f"no output in {name} holds {joiner.closer!r} or has its reasoning in a field of its own. Name the markers "
            "with think_start= and think_end=, or the column with reasoning=. If the log was saved without its "
            "thinking (lm-eval's think_end_token does that), there is nothing to measure",
            "think_end",
        )


def _reaches(size: int, limit: int) -> bool:
    return size >= limit - limit // _DRIFT


def _sample_columns(samples: list[tuple[Problem, Entry]]) -> list[dict[str, Scalar]]:
    """Each sample's place in the log, and the short values of its row that are not its problem's."""
    own = {name for problem, _ in samples for name in problem.metadata}
    names = dict.fromkeys(name for _, entry in samples for name in entry.others if name not in own)
    columns = {name: as_metadata([entry.others.get(name) for _, entry in samples]) for name in names}
    several = len({entry.file for _, entry in samples}) > 1
    return [
        {name: values[at] for name, values in columns.items() if values and name != "kind"}
        | {"logged_at": entry.where if several else entry.place}
        for at, (_, entry) in enumerate(samples)
    ]
