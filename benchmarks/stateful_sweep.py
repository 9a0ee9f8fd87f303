"""The part of gpu.py that times sweeps of eight budgets at Qwen3.5-0.8B's shape, beside our transformers back end."""

import warnings
from functools import partial
from typing import Any

import numpy as np

import thinklab as tl
from benchmarks import random_model, real_lengths, real_traces, transformers_sweep

MODEL = "Qwen3.5-0.8B"
SHORT_BUDGETS, SHORT_PROMPTS, SHORT_RESPONSE = [0, 8, 16, 32, 64, 128, 256, 512], 64, 32
_PROMPT_TOKENS = 100  # about, in both sweeps


def time_stateful_sweep() -> dict[str, Any]:
    """Transformers would take ten minutes over the real traces, so that is estimated. The short sweep checks how."""
    rng = np.random.default_rng(0)

    def short(model: tl.Model, budgets: list[int] = SHORT_BUDGETS) -> tuple[float, int]:
        questions = transformers_sweep.random_questions(rng, SHORT_PROMPTS)
        with warnings.catch_warnings(action="ignore"):
            return transformers_sweep.sweep(model, questions, budgets, SHORT_RESPONSE)

    model = random_model.ours(MODEL)
    ours, tokens = sorted([short(model) for _ in range(4)][1:])[1]
    model.close()

    model, traces = real_traces.warmed(MODEL, speculative_tokens=None), real_traces.read_traces("math500_r1_qwq")
    alone, swept = (real_traces.time_sweep(model, traces, each).seconds for each in ((None,), real_lengths.BUDGETS))
    model.close()

    model = transformers_sweep.load(MODEL)[1]
    short(model, [0, 16])
    theirs, their_tokens = short(model)
    assert abs(tokens / their_tokens - 1) < 0.02
    estimated = _estimate(model, [len(trace.thinking) + len(trace.response) for trace in traces])
    return {
        "model": MODEL,
        "short": {
            "seconds": ours,
            "transformers_seconds": theirs,
            "estimated_transformers_seconds": _estimate(model, [SHORT_BUDGETS[-1] + SHORT_RESPONSE] * SHORT_PROMPTS),
            "over_transformers": theirs / ours,
        },
        "real_traces": {
            "seconds": swept,
            "evaluation_seconds": alone,
            "sweep_over_evaluation": swept / alone,
            "estimated_transformers_seconds": estimated,
            "over_estimated_transformers": estimated / swept,
        },
    }


def _estimate(model: tl.Model, lengths: list[int]) -> float:
    """Only the steps of the trunks: no prefill, no fork, no padding and no grading."""
    steps = np.arange(max(lengths))
    batches = (steps[:, None] < lengths).sum(axis=1)
    passes = np.stack([batches, batches * (steps + _PROMPT_TOKENS)], axis=1)
    return real_traces.summed(passes, partial(transformers_sweep.step_seconds, model))
