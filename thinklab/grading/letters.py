"""Read the letters of the options that a text opens with, such as `B`, `(A)(D)` or `A, C and D`."""

import re
from typing import NamedTuple

_OPENING = r"""(?:[\s*_`$("'\[{<【「]|\\[(\[]|\\(?:boxed|text\w*|math\w+)\{)"""
_CLOSING = r"""(?:[*_`$)"\]}>】」]|\\[)\]]|'(?![a-z]))"""
_FILLER = (
    r"(?i:(?:therefore|thus|then|clearly|indeed|actually|most likely|likely|probably|definitely|still|either|both"
    r"|the|options?|choices?|letters?|I (?:think|believe|choose|pick|would say)|it's|it is"
    r"|[选選][项項]|答案)[,:]? ?)"
)
_LETTER = re.compile(
    rf"(?:{_OPENING}{{0,8}}{_FILLER}){{0,4}}(?P<open>{_OPENING}{{0,12}})"
    rf"(?P<letters>[A-J]{{2,10}}|(?!N/A)[A-Za-j])(?![A-Za-z\d]|[_^-][\w{{]|'\w|\.[a-z]\.)"
    rf"(?P<close>(?: ?{_CLOSING}){{0,8}})(?: ?[两兩三四]?[个個]?[选選]?[项項])?"
)
_JOINER = re.compile(
    r"(?:\.(?= (?:and|or) [A-J]\.))?"
    r" ?(?:,? ?\(?(?P<either>or|and/or|或者?)(?: maybe| possibly| perhaps)?|,? ?(?:and(?: also)?|as well as)"
    r"|以?及|[,;/&|、和与與])(?![a-z])"
)
# An option's own text, and then the next option: "(A) Paris and (C) Rome", or a line for each.
_TEXT_BETWEEN = re.compile(
    r"[.:]? [^\n.;()]{1,80}?(?:,? (?:(?P<either>or)|and)|[,;]) (?=\**(?:\([A-J]\)|[A-J][.)] ))"
    r"|[.:]? [^\n]{1,120}\n[ *-]*(?=\(?[A-J][.)] )|\n[ *-]*(?=\(?[A-J][)*]*(?:$|\n))"
)
# A line of three or more letters alone. Two may be an option and its text, as in "A. I."
_SPELLED_OUT = re.compile(r"[A-J](?:(?:\. |-)[A-J]){2,9}\.?[ *]*(?:\n|\Z)")
_MATHS = re.compile(r" ?(?:[=<>^+]|\\(?![()\]$]|text|quad|[ ,;])|[-*] ?[A-Z]\b)|[(\[]\w[),\]]")
# After these, A and I are options; before other words they are the article and the pronoun.
_AFTER_AN_OPTION = re.compile(r" +(?:because|since|as|is|and|or|which|given|based|due|for|with|here|but|so|not)\b")
_WORD = re.compile(r" +[a-z]| ?[\u4e00-\u9fff]")
# Any other word after a further letter starts a remark on that option, as in "B, and C is wrong".
_CLOSES_A_LIST = re.compile(
    r" +(?:because|since|as|depending|given|based|only|respectively|are (?:both |all )?(?:correct|right|true))\b"
    r"| ?[都均]?是?(?:正[确確]|[对對])"
)
REJECTION = re.compile(
    r"(?i)\b(?:not|wrong|incorrect|false|eliminat\w+|rul(?:e|es|ed) out|cannot|if)\b|n't\b|\?"
    r"|[不错錯误誤若吗嗎]|排除|如果"
)


class Choice(NamedTuple):
    letters: str  # in order of the alphabet
    hedged: bool = False  # "B or C" is not right even where B and C both are

    @classmethod
    def of(cls, letters: str, hedged: bool = False) -> "Choice":
        unique = "".join(sorted(set(letters.upper())))
        return cls(unique, hedged and len(unique) > 1)


def read_letters(text: str, cut: bool = False) -> Choice | None:
    """Return the options that a text opens with. With `cut`, the text may have gone on."""
    if not cut and (line := _SPELLED_OUT.match(text)):
        return Choice.of(re.sub("[^A-J]", "", line[0]))
    chosen: list[str] = []
    at, hedged, either, last_comma = 0, False, False, 0
    while (found := _LETTER.match(text, at)) and _is_option(found, rest := text[found.end() :], bool(chosen)):
        if cut and not found["close"] and not rest.strip(" "):
            return None  # it may be the start of a word
        joiner = _JOINER.match(text, found.end())
        goes_on = _LETTER.match(text, joiner.end()) if joiner else _side_by_side(found, text)
        if chosen and not either and not goes_on and _WORD.match(rest) and not _CLOSES_A_LIST.match(rest):
            del chosen[last_comma or len(chosen) :]  # "B, A and C are wrong"
            break
        chosen.append(found["letters"])
        hedged = hedged or either
        if joiner:
            if cut and joiner[0].strip() != "," and not re.search(r"\w", text[joiner.end() :]):
                return None
            last_comma = len(chosen) if joiner[0].strip() in ",;" else last_comma
            at, either = joiner.end(), bool(joiner["either"])
        elif goes_on:
            at, either = found.end(), False
        elif (listed := _with_their_texts(found, text)) is not None:
            return Choice.of("".join(chosen) + listed.letters, hedged or listed.hedged)
        else:
            break
    return Choice.of("".join(chosen), hedged) if chosen else None


def _is_option(found: re.Match[str], rest: str, further: bool) -> bool:
    """Tell an option from a variable, the article and the pronoun."""
    letters = found["letters"]
    if found["close"]:
        return True
    if _MATHS.match(rest) and not (further and re.match(r"\([A-J]\)", rest)):
        return False
    word_follows = re.match(r" +\w" if letters.islower() else r" +[a-z]", rest)
    if word_follows and (letters.islower() or letters in ("A", "I")):
        return bool(_AFTER_AN_OPTION.match(rest) or (letters.islower() and re.fullmatch(r"(?: [a-j])+\.?\s*", rest)))
    return True


def _side_by_side(found: re.Match[str], text: str) -> bool:
    """Whether a letter in the same style follows, as in `A C` or `(A)(D)`, and unlike the text in `(B) I and II`."""
    other = _LETTER.match(text, found.end())
    if not other or re.search(r"\n|[a-z]{2}", re.sub(r"\\\w+", "", other[0])) or len(other["letters"]) > 1:
        return False
    if "(" in other["open"] and "(" not in found["open"]:  # the option's text, as in "C (A and B)"
        return False
    return other["letters"].isupper() == found["letters"].isupper() and (")" in other["close"]) == (
        ")" in found["close"]
    )


def _with_their_texts(found: re.Match[str], text: str) -> Choice | None:
    """The further options of a list that spells each one out. A list with a word against one is an explanation."""
    letters, at, hedged = "", found.end(), False
    while (between := _TEXT_BETWEEN.match(text, at)) and (other := _LETTER.match(text, between.end())):
        remark = between[0] + text[other.end() :].partition("\n")[0]
        if REJECTION.search(remark) or re.search(r"(?i)\b(?:is|are|would|because|since|both)\b", remark):
            return None
        letters, at, hedged = letters + other["letters"], other.end(), hedged or bool(between["either"])
    return Choice(letters, hedged) if letters else None
