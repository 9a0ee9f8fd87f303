"""Finds a model's thinking format from what its chat template does."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

from thinklab.budgets.checks import nonempty_text
from thinklab.budgets.formats import KNOWN_PAIRS, RESPONSE_TAGS, TAG_PAIRS, Format, Wrapper, format_of
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.chat.rendering import ANSWERED, ASKED, THOUGHT, Renderings
from thinklab.chat.switches import displaced_instructions, find_switch
from thinklab.chat.template import ChatTemplate
from thinklab.errors import InputError

TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\n]{1,40}\]")
_LONGEST = 80  # characters of a marker
_WORDS = (("start", "end"), ("begin", "end"), ("open", "close"), ("prefix", "suffix"))
Pair = tuple[str, str]


class Finding(NamedTuple):
    format: Format | None
    guessed: bool = False  # neither the user nor the template settles it, so an output may
    doubt: str = ""  # the signs of thinking that a model without a format shows


def find_format(
    template: ChatTemplate,
    vocabulary: Vocabulary,
    eos: Collection[int] = (),
    think_start: str | None = None,
    think_end: str | None = None,
) -> Finding:
    """The format with the markers that are given, or else with those that the template or the tokenizer shows."""
    shown, added = Renderings(template), set(vocabulary.added.values())
    stops = [text for token in eos if (text := vocabulary.decode([token]))]
    found = _detect(shown, added, stops)
    if think_start is not None or think_end is not None:
        found = Finding(_named(think_start, think_end, found.format, added))
    if found.format is None:
        return found
    format_ = format_of(found.format.start, found.format.end, _wrapper(shown, stops, found.format))
    switch = find_switch(shown, format_)
    instructions = displaced_instructions(shown, format_, switch)
    return found._replace(format=replace(format_, switch=switch, instructions=instructions))


def _named(start: str | None, end: str | None, own: Format | None, added: set[str]) -> Format:
    for name, value in (("think_start", start), ("think_end", end)):
        if value is not None:
            nonempty_text(name, value)
    if start is None:  # the model is not held to an opening marker that nobody has named, unless it surely has it
        has_it = end in added or (own and own.end == end)
        start = next((pair.start for pair in TAG_PAIRS if pair.end == end and has_it), None)
    elif end is None and (end := KNOWN_PAIRS.get(start) or (own.end if own else None)) is None:
        raise InputError(f"think_start={start!r} needs its closing marker: give think_end too")
    if start == end:
        raise InputError(f"think_start and think_end must differ, but both are {end!r}")
    return format_of(start, end)


def _detect(shown: Renderings, added: set[str], stops: list[str]) -> Finding:
    """What the template writes in the assistant's turn decides. Weaker signs count only if it writes no marker."""
    written = {*_in_prompts(shown, added), *_in_answers(shown, stops)}
    if whole := {(start, end) for start, end in written if start and end}:
        return Finding(format_of(*min(whole))) if len(whole) == 1 else _torn("its chat template writes", whole)
    if written:
        marker = "".join(min(written))
        return Finding(None, True, f"its chat template writes {marker!r}, but not the marker that belongs to it")

    pairs = KNOWN_PAIRS.items()
    dropped = {pair for pair in pairs if _is_dropped(shown, pair)}
    spoken_of = {(start, end) for start, end in pairs if any(end in text for text in shown.prompts)}
    tokens = {(start, end) for start, end in pairs if end in added}
    left: set[Pair] = set()
    for signs in (dropped, spoken_of, tokens):
        left = (left & signs or left) if left else signs
    if len(left) > 1:
        return _torn("its chat template knows" if dropped or spoken_of else "its tokenizer has", left)
    return Finding(format_of(*min(left)) if left else None, guessed=not (dropped or spoken_of))


def _torn(subject: str, pairs: set[Pair]) -> Finding:
    return Finding(None, True, f"{subject} " + " as well as ".join(f"{start}…{end}" for start, end in sorted(pairs)))


def _in_prompts(shown: Renderings, added: set[str]) -> Iterator[Pair]:
    """The blocks that a prompt opens or closes at its end. A marker that is not known is empty."""
    earlier = shown.earlier_turn()
    for prompt in shown.prompts:
        turn = prompt.rpartition(ASKED)[2].rstrip() if ASKED in prompt else ""
        tags = TAG.findall(turn)
        if known := [pair for pair in KNOWN_PAIRS.items() if turn.endswith(pair)]:
            yield from known
        elif (
            len(tags) > 1 and re.search(rf"{re.escape(tags[-2])}\s*{re.escape(tags[-1])}$", turn) and mirror(*tags[-2:])
        ):
            yield tags[-2], tags[-1]
        elif tags and turn.endswith(tags[-1]) and earlier and tags[-1] not in earlier.partition(ANSWERED)[0]:
            # The prompt opens something that an earlier answer does not begin with.
            closers = {tags[-1][0] + "/" + tags[-1][1:], *added, *TAG.findall("".join(shown.prompts))}
            for pair in ((tags[-1], closer) for closer in closers if mirror(tags[-1], closer)):
                sure = pair[1] in added or pair[1] in "".join(shown.prompts) or _is_dropped(shown, pair)
                yield pair if sure else (tags[-1], "")


def _in_answers(shown: Renderings, stops: list[str]) -> Iterator[Pair]:
    """The markers that the template puts around an answer's reasoning, or the empty block of an earlier answer."""
    earlier = shown.earlier_turn().partition(ANSWERED)[0]
    yield from (pair for pair in KNOWN_PAIRS.items() if earlier.rstrip().endswith(pair[1]))
    for turn in shown.turns_with_thinking():
        before, _, rest = turn.partition(THOUGHT)
        after = rest.partition(ANSWERED)[0].strip()
        if known := [pair for pair in KNOWN_PAIRS.items() if after.startswith(pair[1])]:
            start = known[0][0]
            tags = TAG.findall(before)
            is_other = start not in before + shown.thinking_turn and tags and mirror(tags[-1], known[0][1])
            yield (tags[-1], known[0][1]) if is_other else known[0]
        elif (tags := TAG.findall(before)) and (closer := TAG.match(after)) and mirror(tags[-1], closer[0]):
            yield before[before.rindex(tags[-1]) :].strip(), closer[0]
        elif any(map(str.isalpha, after)) and ANSWERED in rest:
            usable = len(after) <= _LONGEST and not any(stop in after for stop in stops)
            yield _opener(before, after, earlier, shown.thinking_turn) if usable else "", after[:_LONGEST]
        return


def _opener(before: str, after: str, earlier: str, prompt: str) -> str:
    """The opening marker among the text `before` the reasoning.

    It is what the model must add to the prompt, or else what the prompt adds to the header that every answer has.
    """
    if before.startswith(prompt) and (written := before[len(prompt) :]).strip():
        return written.lstrip("\n").rstrip()
    size = len(commonprefix([before, earlier]))  # noqa: RUF071 (of texts, not of paths)
    size = next((tag.start() for tag in TAG.finditer(before) if tag.start() < size < tag.end()), size)
    if added := before[size:].strip() or (prompt[len(before) :].strip() if prompt.startswith(before) else ""):
        return added
    closer = TAG.match(after)  # every answer has a block, if only an empty one
    starts = [tag.start() for tag in TAG.finditer(before) if closer and mirror(tag[0], closer[0])]
    return before[starts[-1] :].strip() if starts else ""


def _is_dropped(shown: Renderings, pair: Pair) -> bool:
    """Whether the template takes such a block out of an earlier answer."""
    turn = shown.earlier_turn(THOUGHT.join(pair) + ANSWERED)
    return ANSWERED in turn and THOUGHT not in turn


def mirror(opener: str, closer: str) -> bool:
    """Whether two tags are a pair, such as <a> and </a>, <|START_A|> and <|END_A|>, or <|a> and <a|>."""
    swapped = {opener.replace(case(first), case(last)) for first, last in _WORDS for case in (str.lower, str.upper)}
    slashed = {opener[:size] + "/" + opener[size:] for size in (1, 2)}
    return closer != opener and closer in {*swapped, *slashed, f"<{opener[2:-1]}|>"}


def _wrapper(shown: Renderings, stops: list[str], format_: Format) -> Wrapper:
    """The tags that the template puts around an earlier response, or asks for: the model writes those itself."""
    before, _, after = shown.earlier_turn().partition(ANSWERED)
    tags, closer = TAG.findall(before), TAG.match(after.lstrip())
    if tags and closer and before.rstrip().endswith(tags[-1]) and mirror(tags[-1], closer[0]):
        is_header = tags[-1] in shown.thinking_turn or tags[-1] in format_.end or closer[0] in stops
        return ("", "") if is_header else (tags[-1], closer[0])
    return RESPONSE_TAGS if any(all(tag in text for tag in RESPONSE_TAGS) for text in shown.prompts) else ("", "")
