"""Find the name or the word that a concluding sentence gives, as in "So Mira earns the most"."""

import re

_LEAD_IN = re.compile(
    r"(?is)^.*(?:^|[,;:] ?|and )(?:so|therefore|thus|hence|then|clearly|overall|in conclusion|this means|which means)\b"
    r"(?: that)?,? ?"
)
_PREAMBLE = re.compile(r"(?i)^(?:[a-z]{3,}ing|of|among|after|between|since|because|with|from|out|in|by|based) [^,]*, ")
_DOUBT = re.compile(
    r"(?i)\b(?:not|no|never|cannot|n?either|n?or|and|if|unless|whether|but|except|maybe|may|might|could|both|same"
    r"|(?:less|fewer)\b.*\bthan|non)\b|n't|[?,/]"
)
_NAME = re.compile(r"\b(?!(?:The|This|That|It|He|She|They|We|I|An?|His|Her|Their|Its)\b)[A-Z][a-z]+(?: [A-Z][a-z]+)*")
_COMPLEMENT = re.compile(r"\b(?:is|are|was|were|be) (?:an? )?([a-z-]+)$")


def named_in(sentence: str, gold: str) -> str | None:
    """Return None unless the sentence names one thing alone, and neither denies nor hedges it."""
    clause = _LEAD_IN.sub("", sentence.strip().removeprefix("that ")).replace("*", "").strip(" .!")
    clause = re.split(r",? (?:because|since|followed)\b|, (?:with|at)\b", _PREAMBLE.sub("", clause))[0]
    if " " not in clause or _DOUBT.search(clause):
        return None
    subject, _, rival = clause.partition(" than ")
    ending = re.search(rf"(?i)(?<![\w-]){re.escape(gold)}$", clause)
    if ending and ending[0].islower() and not rival:
        return None if re.search(r"\b(?:of|from|to|north|south|semi|half) $", clause[: ending.start()]) else ending[0]
    names = list(_NAME.finditer(subject))
    if gold[0].isupper() and len(names) == 1 and not subject.startswith("'s", names[0].end()):
        [name] = names
        if name.start() == 0 or re.fullmatch(r".* (?:is|was|be|on an?|on) ", subject[: name.start()]):
            return name[0]
    complement = _COMPLEMENT.search(clause)
    return complement[1] if complement else None
