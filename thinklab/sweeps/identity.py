"""The settings that a run records, and the refusal to mix results that were made with others."""

import dataclasses
import json
import os
import platform
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from thinklab.budgets.formats import Format
from thinklab.chat.opening import Opening, template_digest
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Dataset
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.kinds import AUTO
from thinklab.grading.pool import GradingPool
from thinklab.runs.manifest import Manifest
from thinklab.runs.problems import describe_problems, digest, problem_text
from thinklab.runs.settings import Settings
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Source

_PACKAGES = ("thinklab", "numpy", "tokenizers", "paddlepaddle", "paddlepaddle-gpu", "math-verify")
_CUPY = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
FORMAT_READING = "format_reading"  # format version 1 lacks this key: it knew no switch but enable_thinking
_LATER_FACTS = ("opening", "unapplied_sampling", "answer_kind", FORMAT_READING)

# What decides a row, by the name that a user knows it by.
Paths = Mapping[str, tuple[str, ...]]
_IDENTITY: Paths = {
    "model weights": ("model", "fingerprint"),
    "number format of the back end": ("model", "dtype"),
    "kind of request (direct=True, or chat_only)": ("model", "requests"),
    "tokenizer": ("model", "tokenizer"),
    "chat template": ("model", "template"),
    "think_start": ("model", "think_start"),
    "think_end": ("model", "think_end"),
    "tags around the response": ("model", "response_wrapper"),
    "EOS ids": ("model", "eos_ids"),
    "sampling temperature": ("sampling", "temperature"),
    "sampling top_k": ("sampling", "top_k"),
    "sampling top_p": ("sampling", "top_p"),
    "seed": ("seed",),
    "max_tokens": ("max_tokens",),
    "system prompt": ("system",),
    "prompt": ("prompt",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "logged traces that serve as the trunks": ("traces", "hash"),
    "shots": ("shots",),
    "deterministic": ("model", "deterministic"),
    "budget_field": ("model", "budget_field"),
    "extra_body": ("model", "extra_body"),
    **{name: ("sampling", name) for name in ("min_p", "presence_penalty", "repetition_penalty")},
    "logprobs": ("logprobs",),
}


def describe_run(model: Source, data: Dataset, plan: Plan, pool: GradingPool) -> Settings:
    """No path of this machine gets in."""
    record = model.describe()
    note, device = record.pop("note", None), record.pop("device", None)
    chat, arguments = model.chat, plan.template_arguments
    settings = {
        "model": {**record, **chat.describe(), "template": template_digest(chat, arguments)},
        "dataset": describe_problems(data.name, data),
        "sampling": plan.sampling.to_json(),
        "seed": plan.seed,
        "samples": plan.grid.samples,
        "max_tokens": plan.max_tokens,
        "system": plan.system,
        "prompt": plan.prompt,
        **({"shots": plan.shots} if plan.shots else {}),
        **({"logprobs": True} if plan.logprobs else {}),
        "chat_template_kwargs": dict(plan.template_arguments),
        "template_date": (plan.now or datetime.now()).date().isoformat() if chat.template.prints_date else None,
        "opening": dataclasses.asdict(Opening.of(chat, plan.system, arguments)),
        FORMAT_READING: 2,
        "unapplied_sampling": chat.unapplied,
        "grader": pool.name,
        **pool.grader.recorded(),
        **({"answer_kind": plan.answer_kind or AUTO} if any(rule.early_exit for rule in plan.grid.rules) else {}),
        "note": note,
        **describe_machine(device),
    }
    try:
        return Settings.of(json.loads(json.dumps(settings)))
    except TypeError as error:
        raise InputError(f"chat_template_kwargs must be plain JSON values: {error}") from None


def with_new_facts(stored: Settings, settings: Settings) -> Settings:
    """A resumed run's settings, with what an earlier release or call did not record."""
    lacking = settings.json.keys() - stored.json.keys()
    if FORMAT_READING in lacking:
        lacking.add("opening")
    return stored.updated(**{key: settings.json[key] for key in _LATER_FACTS if key in lacking})


def with_backend(stored: Settings, settings: Settings) -> Settings:
    """Paddle and NumPy compute the same, so either may add to the other's run, which then names both."""
    used = dict.fromkeys(f"{stored.model.backend}+{settings.model.backend}".split("+"))
    if used.keys() != {"paddle", "numpy"}:
        return stored
    versions = settings.json["versions"] | stored.json["versions"]
    return stored.updated(model=stored.json["model"] | {"backend": "+".join(used)}, versions=versions)


def _other_adapter(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    if old.get("adapter_fingerprint") == new.get("adapter_fingerprint"):
        return []
    there, here = (repr(each["adapter"]) if each.get("adapter") else "none" for each in (old, new))
    found = f"adapter: {there} there, {'other weights or settings' if there == here else here} here"
    if there == "none" and old.get("name") == new["name"]:
        found += ". The run measured the bare base: adapter='none' (--adapter none) goes on with it"
    return [found]


def describe_machine(device: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES + _CUPY:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {"device": device, "system": platform.system(), "machine": platform.machine(), "cpus": os.cpu_count()}
    return {"hardware": hardware, "versions": versions}


def identity_digest(settings: Settings) -> str:
    return digest([_look_up(settings.json, path) for path in _IDENTITY.values()])


def other_settings(stored: Settings, settings: Settings, plan: Plan, paths: Paths = _IDENTITY) -> list[str]:
    """Each setting that decides the rows, and that is not the stored run's."""
    found = [
        f"{name}: {_short(old)} there, {_short(new)} here"
        for name, path in paths.items()
        if (old := _look_up(stored.json, path)) != (new := _look_up(settings.json, path))
    ]
    if plan.now and settings.date != stored.date:  # a call that gives no date takes the run's
        found.append(f"template_date: {stored.date} there, {settings.date} here")
    return found


def refuse_mixing(
    folder: Path, stored: Manifest, settings: Settings, data: Dataset, plan: Plan, longest_prompt: int
) -> None:
    """Names all that differs."""
    paths = dict(_IDENTITY)
    context, stored_context = settings.model.context or 0, stored.settings.model.context or 0
    if not stored.settings.model.unlisted_context:  # its rows were cut at the server's real limit all the same
        context += settings.model.unlisted_context
    if context < min(stored_context, longest_prompt + plan.max_tokens):
        paths["context length (max_model_len, or what the KV cache holds: see kv_cache_tokens)"] = ("model", "context")
    if any(rule.early_exit for rule in plan.grid.rules) and stored.settings.model.format != settings.model.format:
        paths["white space that probes put around the closing marker"] = ("model", "own_padding")
    differences = other_settings(stored.settings, settings, plan, paths)
    differences += _other_adapter(stored.settings.json.get("model") or {}, settings.json["model"])
    rules = stored.rules
    differences += [
        f"the rule labelled {rule.label!r}: {rules[rule.label]} there, {rule} here"
        for rule in plan.grid.rules
        if rules.get(rule.label, rule).joined(rule) is None
    ]
    if changed := [
        problem for problem in data if problem_text(stored.problems.get(problem.id, problem)) != problem_text(problem)
    ]:
        first, before = changed[0], stored.problems[changed[0].id]
        parts = ("question", "answer", "kind", "messages")
        part = next(name for name in parts if getattr(first, name) != getattr(before, name))
        differences.append(f"problem text: {len(changed):,} in the dataset changed, first the {part} of {first.id!r}")
    if differences:
        listed = "".join(f"\n  - {difference}" for difference in differences)
        raise InputError(
            f"{folder} holds a run with other settings, so this call would mix results. "
            f"Give another out=, or use the run's settings:{listed}"
        )
    first, now = (_look_up(each.json, ("hardware", "device")) for each in (stored.settings, settings))
    if _look_up(settings.json, _IDENTITY["deterministic"]) and first != now:
        message = f"the run began on {first}, and deterministic=True does not promise the same rows on {now}"
        warnings.warn(message, ThinklabWarning, stacklevel=4)


def refuse_other_switch(folder: Path, stored: Manifest, settings: Settings, chat: Chat) -> None:
    """Format version 1 records no switch, so `refuse_mixing` cannot tell that its prompts differ from today's."""
    if FORMAT_READING in stored.settings.json or settings.model.by_usage or chat.markers is None:
        return
    has_off = not all(rule.thinks for rule in stored.rules.values())
    opening = Opening(**settings.opening)
    other_block = opening.off_suffix and chat.markers.format.padding != Format.padding
    if chat.switch.cue or (has_off and (opening.off_arguments or opening.off_word or other_block)):
        raise InputError(
            f"{folder} was made before thinklab knew how this model turns its thinking on and off. It still opens, "
            "but new rows would not belong with its own. Give another out=",
            "out",
        )


def moved(stored: Settings, settings: Settings) -> Settings:
    """A resumed run's settings with this call's server. Only a call that names the folder gets here with another."""
    old, new = stored.model.address, settings.model.address
    if old == new or new is None:
        return stored
    if old:
        message = f"the run's server has moved from {old} to {new}. Since out= names the run, it goes on there"
        warnings.warn(message, ThinklabWarning, stacklevel=5)
    return stored.updated(model=stored.json["model"] | {"address": new})


def resumed(plan: Plan, settings: Settings, context: int, longest_prompt: int) -> Plan:
    """`plan` with the date, the context and the kind of probe that the run began with. None is the user's to repeat."""
    date, stored = settings.template_date, settings.model.context or context
    if stored < min(context, longest_prompt + plan.max_tokens):
        message = f"the run began with a context of {stored:,} tokens, and keeps it although {context:,} would fit now"
        warnings.warn(message, ThinklabWarning, stacklevel=4)
    now = datetime.fromisoformat(date) if date else None
    return dataclasses.replace(plan, now=now, context=min(stored, context), answer_kind=settings.probed_kind)


def _look_up(settings: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        settings = (settings or {}).get(key)
    return settings


def _short(value: Any) -> str:
    text = "not set" if value is None else repr(value)
    return text if len(text) <= 100 else f"{text[:60]}…{text[-39:]}"
