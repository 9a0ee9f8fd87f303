"""The part of gpu.py that sweeps outputs of real lengths. The weights are random, so a script ends each output."""

import json
import tempfile
import time
from typing import Any
from unittest import mock

import numpy as np

import thinklab as tl
from benchmarks import random_model
from tests.shared_data import ROOT
from thinklab.engine import sessions
from thinklab.engine.sequence import Sequence
from thinklab.rules.request import Request

MODEL, PROBLEMS, LONGEST_THINKING, PROMPT_TOKENS = "R1-Distill-1.5B", 200, 16_000, 100
SAMPLING = {"temperature": 0.6, "top_k": 0, "top_p": 0.95}  # that model's defaults
BUDGETS = [0, 256, 512, 1024, 2048, 4096, 8192, None]
FIRST_MADE_UP = 1000  # an id past the demo tokenizer's own
LENGTHS = ROOT / "math500_lengths.json"  # [thinking tokens, response tokens] of traces, which the problems take in turn


def scripted(model: tl.Model, lengths: dict[tuple[int, ...], tuple[int, int]]) -> type[Sequence]:
    """A request that opens its thinking, closes it and ends where `lengths` says for its prompt, and nowhere else.

    The host changes the tokens after their burst, so the GPU does all of its usual work, and a little more.
    """
    opening, closing, end = model.chat.markers.start.id, model.chat.markers.end.id, model.chat.eos[0]
    special = {opening, closing, *model.chat.eos}

    class Scripted(Sequence):
        def __init__(self, prompt: list[int], *arguments: Any, **options: Any) -> None:
            super().__init__(prompt, *arguments, **options)
            thinking, response = lengths[tuple(prompt[:PROMPT_TOKENS])]
            close = prompt.index(closing) if closing in prompt else PROMPT_TOKENS + thinking
            self._script = {PROMPT_TOKENS: opening, close: closing, close + 1 + response: end}

        def accept(self, sampled: list[int], emitted: list[int]) -> None:
            tokens = sampled if special.isdisjoint(sampled) else [100 if t in special else t for t in sampled]
            if not self.sampling.temperature:  # a probe, which gets only made-up words and so never holds an answer
                tokens, self._script = [max(token, FIRST_MADE_UP) for token in tokens], {}
            for place, token in self._script.items():
                if 0 <= place - len(self.tokens) < len(tokens):
                    tokens[place - len(self.tokens)] = token
            super().accept(tokens, tokens)

    return Scripted


def sweep_seconds(
    model: tl.Model, lengths: np.ndarray, budgets: list[int | None], rule: Any = "operator", **sampling: float
) -> float:
    """All of `tl.sweep`, on new prompts. Each digit of a question is one token."""
    digits = PROMPT_TOKENS - len(model.chat.prompt("", Request()).ids)
    questions = ["".join(map(str, row)) for row in np.random.default_rng().integers(0, 10, (len(lengths), digits))]
    data = tl.Dataset([tl.Problem(f"p{i}", question, "1") for i, question in enumerate(questions)], prompt="{question}")
    prompts = [tuple(model.chat.prompt(question, Request()).ids) for question in questions]
    request = scripted(model, dict(zip(prompts, lengths.tolist(), strict=True)))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sessions, "Sequence", request):
        started = time.perf_counter()
        grid = {"thinking": budgets, "rules": [rule], "max_tokens": int(lengths.sum(axis=1).max()) + 2}
        run = tl.sweep(model, data, **grid, **SAMPLING | sampling, out=folder, progress=False)
        elapsed, rows = time.perf_counter() - started, run.samples
    print(f"  {len(budgets)} budgets, {run.cost.generated_tokens:,} tokens: {elapsed:.1f} s", flush=True)
    thinking, response = lengths[rows.problem_id.str[1:].astype(int)].T
    np.testing.assert_array_equal(
        rows.thinking_tokens, np.minimum(thinking, rows.thinking_budget.fillna(thinking.max()))
    )
    np.testing.assert_array_equal(rows.response_tokens, response)
    if rule != "operator":
        np.testing.assert_array_equal(rows.probe_tokens, thinking // rule.every * rule.probe_tokens)
    return elapsed


def warmed(lengths: np.ndarray, **options: Any) -> tl.Model:
    """A short sweep passes through every batch size, and so compiles the kernels."""
    model = random_model.ours(MODEL, **options)
    sweep_seconds(model, np.stack([lengths[:, 0] // 32 + 2, lengths[:, 1] // 32 + 1], axis=1), [0, None])
    return model


def read_lengths() -> np.ndarray:
    if not LENGTHS.exists():
        raise SystemExit(f"{LENGTHS.name} is absent: set THINKLAB_TEST_DATA to the folder that holds it")
    return np.minimum(np.resize(json.loads(LENGTHS.read_text()), (PROBLEMS, 2)), LONGEST_THINKING)


def time_probes() -> dict[str, float]:
    """The worst case: no sample exits, and every probe decodes all of its 16 tokens."""
    lengths, rule = read_lengths(), tl.EarlyExit("confidence", [0.99])
    model = warmed(lengths)
    sweep_seconds(model, np.tile([[130, 2]], (PROBLEMS, 1)), [None], rule)
    evaluation, probed = (sweep_seconds(model, lengths, [None], each) for each in ("operator", rule))
    return {"probes": int((lengths[:, 0] // rule.every).sum()), "over_evaluation": probed / evaluation}


def time_real_lengths(bandwidth: float) -> dict[str, float]:
    lengths = read_lengths()
    config, outputs = random_model.config_of(MODEL), lengths.sum(axis=1) + 2
    weights = config.decoder_parameters + config.vocabulary_size * config.hidden
    keys = int((outputs * (2 * PROMPT_TOKENS + outputs - 1) // 2).sum())
    floor = 2 * (int(outputs.max()) * weights + keys * config.kv_values_per_token) / bandwidth
    model = warmed(lengths)
    evaluation, sweep = sweep_seconds(model, lengths, [None]), sweep_seconds(model, lengths, BUDGETS)
    model.close()
    deterministic = sweep_seconds(warmed(lengths, deterministic=True), lengths, [None])
    return {
        "tokens": int(outputs.sum()),
        "evaluation_seconds": evaluation,
        "floor_fraction": floor / evaluation,
        "sweep_over_evaluation": sweep / evaluation,
        "deterministic_over_evaluation": deterministic / evaluation,
    }
