"""What each rule of a run injects. It is stored, so that one label never stands for two sequences."""

from collections.abc import Mapping
from pathlib import Path

from thinklab.budgets.rules import Rule
from thinklab.budgets.startup import shell_word
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Problem
from thinklab.errors import InputError
from thinklab.runs.manifest import Manifest
from thinklab.runs.notes import exact_json
from thinklab.runs.settings import Settings
from thinklab.sweeps.plan import Plan


def injected_texts(chat: Chat, plan: Plan, problem: Problem) -> dict[str, str]:
    """By label, for the rules that inject something."""
    texts = {}
    for rule in plan.grid.rules:
        if rule.mechanism.injects:
            request = plan.request(rule)
            policy = chat.policy(chat.prompt(plan.messages(problem), request), request)
            texts[rule.label] = chat.vocabulary.decode(policy.inject)
    return {label: text for label, text in texts.items() if text}


def with_sequences(settings: Settings, plan: Plan, texts: Mapping[str, str], chat: Chat) -> Settings:
    """With each text that a reader without a tokenizer could not tell from its rule."""
    injected = dict(settings.injected)
    for rule in plan.grid.rules:
        text = texts.get(rule.label)
        if text and not text == settings.injected_text(rule) == _stored_text(settings, rule, chat):
            injected[rule.label] = text
    return settings.updated(injected=injected) if injected else settings


def refuse_other_sequences(folder: Path, stored: Manifest, plan: Plan, texts: Mapping[str, str], chat: Chat) -> None:
    for rule in plan.grid.rules:
        if rule.label not in stored.rules or rule.label not in texts:
            continue
        old, new = _stored_text(stored.settings, rule, chat), texts[rule.label]
        if old in (None, new):
            continue
        sequence = chat.vocabulary.decode(stored.settings.model.injected_ids)
        cure = "Give the rule another label=, which reuses the stored trunks"
        if chat.markers and chat.vocabulary.decode(chat.markers.inject) != sequence and sequence.startswith(old):
            cure = (
                f"To continue the run, load or connect the model with think_truncate_prompt={exact_json(sequence)} "
                f"(--think-truncate-prompt {shell_word(sequence)}). To measure the new injected sequence, give another "
                "out="
            )
        raise InputError(
            f"{folder} holds a run whose rule {rule.label!r} injected {old!r}, and this call would inject {new!r}. "
            + cure,
            "think_truncate_prompt",
        )


def _stored_text(settings: Settings, rule: Rule, chat: Chat) -> str | None:
    if rule.label not in settings.injected and rule.mechanism.injects_models_sequence(rule):
        return chat.vocabulary.decode(settings.model.injected_ids)  # format version 1 has only the ids
    return settings.injected_text(rule)
