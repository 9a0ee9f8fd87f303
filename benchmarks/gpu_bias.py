"""Times a decode step of the cuda back end under a `tl.Bias`, over a plain one. The target is at most 1.03.

    python benchmarks/gpu_bias.py

The smallest model with short contexts pays most. The result goes to results/benchmarks/gpu_bias.json.
"""

import gc
import json
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # it also runs from a checkout that is not installed

import numpy as np  # noqa: E402

import thinklab as tl  # noqa: E402
from benchmarks import random_model  # noqa: E402
from thinklab.core.sampling import Sampling  # noqa: E402
from thinklab.rules.request import Request  # noqa: E402

MODEL, PROMPT_TOKENS, BURSTS = "Qwen3-0.6B", 512, 2
# So slight that both sides draw the same tokens, and so have the same drafts.
RAMP = tl.Bias(dict.fromkeys(range(2000, 2032), -1e-4), ramp=True)


def seconds(model: tl.Model, prompts: list[list[int]], rule: tl.Rule) -> float:
    """Whole engine steps, the host's part included, once every row has decoded for one burst."""
    request = Request(rule, thinking=4096, response=64, sampling=Sampling(0.6, 20, 0.95))
    with model.exclusive() as engine:
        sequences = [model.sequence(prompt, request, seed) for seed, prompt in enumerate(prompts)]
        for sequence in sequences:
            engine.add(sequence)
        while not all(sequence.decoding for sequence in sequences):
            engine.step()
        engine.step()
        started = time.perf_counter()
        for _ in range(BURSTS):
            engine.step()
        elapsed = time.perf_counter() - started
        for sequence in sequences:
            engine.cancel(sequence)
    return elapsed


def compare(model: tl.Model, batch: int, drafts: int) -> dict[str, float]:
    prompts = np.random.default_rng(0).integers(1000, 100_000, (batch, PROMPT_TOKENS)).tolist()
    biased = np.array([False, True] + [False, True, True, False] * (1 if batch > 64 else 3))
    times = np.array([seconds(model, prompts, RAMP if each else tl.Rule("operator")) for each in biased])
    biased, times = biased[2:], times[2:]  # the first two compile the kernels
    ratio = np.median(times[biased]) / np.median(times[~biased])
    row = {"batch": batch, "drafts": drafts, "over_plain_step": round(float(ratio), 4)}
    print(row, flush=True)
    return row


def main() -> None:
    gc.freeze()
    rows = []
    for drafts, batches in ((0, (1, 32, 256)), (3, (1, 32))):
        model = random_model.ours(MODEL, speculative_tokens=drafts, kv_cache_tokens=200_000)
        rows += [compare(model, batch, drafts) for batch in batches]
    record = {"card": model.engine.device, "model": MODEL, "biased_tokens": len(RAMP.biases), "steps": rows}
    print(json.dumps(record))
    (ROOT / "results" / "benchmarks" / "gpu_bias.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
