"""The part of gpu.py that times sweeps of eight budgets at Qwen3.5-0.8B's shape, beside our transformers back end."""

import json
import math
import signal
import warnings
from typing import Any

import numpy as np

import thinklab as tl
from benchmarks import random_model, real_lengths, real_traces, transformers_sweep
from thinklab.shipped import DEMO_MODEL

MODEL = "Qwen3.5-0.8B"
SHORT_BUDGETS, SHORT_PROMPTS, SHORT_RESPONSE = [0, 8, 16, 32, 64, 128, 256, 512], 64, 32
_PATIENCE = 30  # the target: transformers is stopped once it has taken so many times as long on the real traces


def time_stateful_sweep() -> dict[str, Any]:
    """It takes twelve minutes, nearly all of it in transformers."""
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

    # That back end has no drafts, so only the traces' lengths matter. The demo's template leaves the opening to them.
    template = json.loads((DEMO_MODEL / "tokenizer_config.json").read_text())["chat_template"]
    model = transformers_sweep.load(MODEL, chat_template=template)[1]
    short(model, [0, 16])
    theirs, their_tokens = short(model)
    assert abs(tokens / their_tokens - 1) < 0.02
    lengths = np.array([(len(trace.thinking), len(trace.response)) for trace in traces])
    steps_before = model.engine.counts.steps
    their_sweep = _seconds_or_give_up(model, lengths, math.ceil(_PATIENCE * swept))
    return {
        "model": MODEL,
        "short": {"seconds": ours, "transformers_seconds": theirs, "over_transformers": theirs / ours},
        "real_traces": {
            "seconds": swept,
            "evaluation_seconds": alone,
            "sweep_over_evaluation": swept / alone,
            "transformers_seconds_at_least": their_sweep,
            "transformers_steps": model.engine.counts.steps - steps_before,
            "longest_trace": int(lengths.sum(axis=1).max()),
            "over_transformers_at_least": their_sweep / swept,
        },
    }


def _seconds_or_give_up(model: tl.Model, lengths: np.ndarray, most: int) -> float:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(most)
    try:
        return real_lengths.sweep_seconds(model, lengths, real_lengths.BUDGETS, **transformers_sweep.SAMPLING)
    except KeyboardInterrupt:
        if signal.alarm(0):  # the user's own
            raise
        return most
    finally:
        signal.alarm(0)
