"""Checks the cuda back end, then times it beside its floors and baselines.

    python benchmarks/gpu.py [--only decode reorder ...]

results/benchmarks/README.md has the method. A whole run takes about 45 minutes and 80 GB of GPU memory.
Each part replaces its entry in results/benchmarks/gpu.json as soon as it ends, and "recorded" there names the
card and the commit of each.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # it also runs from a checkout that is not installed

import cupy  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import thinklab as tl  # noqa: E402
from benchmarks import (  # noqa: E402
    baseline,
    gpu_operators,
    pytorch_parts,
    random_model,
    real_lengths,
    real_traces,
    stateful_sweep,
)
from tests.engine import reference  # noqa: E402
from thinklab.core.sampling import Sampling  # noqa: E402
from thinklab.engine.config import ModelConfig  # noqa: E402
from thinklab.rules.request import Request  # noqa: E402

SMALL = "Qwen3-0.6B"
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
DECODES = [(SMALL, 256, 1024), (SMALL, 64, 8192), ("Qwen3-8B", 64, 4096), (SMALL, 1, 1024)]
LONG_TAILS = [(1, 8192), (8, 8192), (32, 4096), (128, 2048)]  # batch, context
OTHER_BATCHES = [(3, 6000), (20, 3000), (72, 1500), (200, 800)]
THINKING, RESPONSE = [64, 128, 256, 512], [16, 32, 64]
RECORD = ROOT / "results" / "benchmarks" / "gpu.json"
RNG = np.random.default_rng(0)


def prompts(count: int, length: int) -> list[list[int]]:
    return RNG.integers(1000, 100_000, (count, length)).tolist()


def seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def check() -> dict[str, float]:
    """Logits against float32 transformers, through chunked prefill and both paths of decoding."""
    model, exact = random_model.ours(SMALL), random_model.theirs(SMALL, torch.float32)
    batches = prompts(1, 700), prompts(12, 97)
    worst = max(reference.relative_errors(*reference.paired_logits(model, exact, texts, 4)).max() for texts in batches)
    if not worst < 2e-2:
        raise SystemExit(f"the logits are off by {worst:.3g}: nothing is timed")
    return {"worst_relative_error": float(worst)}


def weight_bytes(config: ModelConfig, unused_experts: float) -> float:
    """What a step reads of them, as the checkpoint stores them."""
    dense = 1 if config.fp8_block else 2
    unused = unused_experts * 3 * config.mixture.intermediate * config.hidden if config.mixture else 0
    experts = (config.expert_parameters - unused) * (17 / 32 if config.mxfp4_experts else dense)
    return (
        (config.decoder_parameters - config.expert_parameters) * dense
        + experts
        + 2 * config.vocabulary_size * config.hidden
    )


def state_bytes(config: ModelConfig) -> int:
    """One read and one write of a request's DeltaNet matrices, or one read of its windows' keys and values."""
    if net := config.delta_net:
        return len(net.layers) * 2 * 4 * net.value_width * net.key_dim
    window = config.window
    return len(window.layers) * window.size * 2 * 2 * config.kv_heads * config.head_dim if window else 0


def time_decode(
    model: tl.Model,
    batch: int,
    context: int,
    bandwidth: float,
    forks: int = 1,
    logprobs: bool = False,
    **sampling: float,
) -> dict[str, Any]:
    """Whole engine steps, around the moment at which the mean context is `context`. `forks` share each prompt."""
    config, timed, unused = random_model.config_of(model.name), 128 if batch > 1 else 512, []
    request = Request(thinking=4096, response=64, sampling=Sampling(**SAMPLING, **sampling), logprobs=logprobs)
    with model.exclusive() as engine:
        length = context - timed // 2 - 128
        texts = [text for text in prompts(batch // forks, length) for _ in range(forks)]
        sequences = [model.sequence(prompt, request, seed) for seed, prompt in enumerate(texts)]
        for sequence in sequences:
            engine.add(sequence)
        while engine.busy and np.mean([sequence.cached for sequence in sequences]) < context - timed // 2 - 24:
            engine.step()
        before = np.array([len(sequence.tokens) for sequence in sequences])

        def decode() -> None:
            while len(sequences[0].tokens) < before[0] + timed and engine.busy:
                engine.step()

        elapsed = seconds(decode)
        after = np.array([len(sequence.tokens) for sequence in sequences])
        assert not engine.scheduler.preemptions
        assert not any(sequence.finished for sequence in sequences)
        while config.mixture and len(unused) < 2:  # in the last step of this burst, and of the next
            counts = engine.backend._space.experts.counts.get()[list(config.mixture.layers), :-1]
            unused.append(np.count_nonzero(counts == 0))
            engine.step()
    timed = int((after - before).max())
    tokens, keys = int((after - before).sum()), int(((after - before) * (before + after - 1)).sum() // 2)
    weights = weight_bytes(config, np.mean(unused or 0))
    floor = (timed * weights + 2 * keys * config.kv_values_per_token + tokens * state_bytes(config)) / bandwidth
    print(f"  {model.name}, {batch} x {context}: {1000 * elapsed / timed:.3f} ms, {floor / elapsed:.0%}", flush=True)
    return {
        "model": model.name,
        "batch": batch,
        "context": context,
        "mean_context": keys / tokens,
        "step_ms": 1000 * elapsed / timed,
        "tokens_per_s": tokens / elapsed,
        "weight_gigabytes": weights / 1e9,
        "floor_fraction": floor / elapsed,
    }


def against_pytorch(name: str, bandwidth: float, cases: list[tuple[int, int]] = LONG_TAILS) -> list[dict[str, Any]]:
    """The time of a step made of PyTorch's best parts, over ours."""
    model, rows = random_model.ours(name), []
    for case in cases:
        ours = time_decode(model, *case, bandwidth)
        theirs = pytorch_parts.step_milliseconds(random_model.config_of(name), case[0], round(ours["mean_context"]))
        print(f"  PyTorch's parts: {theirs:.3f} ms", flush=True)
        rows.append(ours | {"pytorch_step_ms": theirs, "ratio": theirs / ours["step_ms"]})
    return rows


def time_penalties(bandwidth: float) -> dict[str, float]:
    """A step with both penalties and min-p, over one without. Nearly all tokens are distinct, which costs most."""
    model, on = random_model.ours(SMALL), {"presence_penalty": 1.5, "repetition_penalty": 1.1, "min_p": 0.05}
    plain, penalized = (time_decode(model, 64, 4096, bandwidth, 1, **each)["step_ms"] for each in ({}, on))
    return {"batch": 64, "context": 4096, "over_plain_step": penalized / plain}


def time_logprobs(bandwidth: float) -> list[dict[str, float]]:
    """A step with log-probabilities, over one without. The smallest model with short contexts pays most."""
    model, rows = random_model.ours(SMALL), []
    for batch in (1, 32, 256):
        order = np.array([False, True, True, False] * 2)  # neither side always follows the other
        times = np.array([time_decode(model, batch, 1024, bandwidth, 1, bool(each))["step_ms"] for each in order])
        rows.append({"batch": batch, "over_plain_step": np.median(times[order]) / np.median(times[~order])})
    return rows


def time_experts(name: str, bandwidth: float) -> list[dict[str, Any]]:
    gc.collect()
    model = random_model.ours(name)
    return [time_decode(model, batch, 2048, bandwidth) for batch in (1, 16, 64)]


def prefill_rate(read: Callable[[list[list[int]]], Any], batch: int, length: int = 2048) -> float:
    """Tokens a second. The median of three, each on new prompts so that no page is found in the cache."""
    times = [seconds(partial(read, prompts(batch, length))) for _ in range(4)]
    return batch * length / float(np.median(times[1:]))


def time_prefill(model: tl.Model, batch: int) -> dict[str, Any]:
    """It closes the model, to make room for transformers' own."""
    ours = prefill_rate(lambda texts: model.generate(texts, max_tokens=1, **SAMPLING), batch)
    model.close()
    gc.collect()
    usual = random_model.theirs(model.name)
    with torch.no_grad():
        theirs = prefill_rate(lambda texts: usual(torch.tensor(texts, device="cuda"), logits_to_keep=1), batch)
    return {"tokens_per_s": ours, "transformers_tokens_per_s": theirs, "speedup": ours / theirs}


def time_architecture(name: str, bandwidth: float) -> list[dict[str, Any]]:
    gc.collect()
    model = random_model.ours(name)
    rows = [time_decode(model, batch, 4096, bandwidth) for batch in (1, 16, 64) if batch <= model.engine.rows]
    prefill = time_prefill(model, 8)
    print(" ", prefill, flush=True)
    return [row | {"prefill": prefill} for row in rows]


def time_our_sweep(model: tl.Model, count: int = 256, length: int = 128) -> tuple[float, tl.Run, list[list[int]]]:
    """All of `tl.sweep`, grading and the run folder included. Each digit of a question is one token."""
    digits = length - len(model.chat.prompt("", Request()).ids)
    questions = ["".join(map(str, RNG.integers(0, 10, digits))) for _ in range(count)]
    data = tl.Dataset([tl.Problem(f"p{i}", question, "1") for i, question in enumerate(questions)], prompt="{question}")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this model does not think")
        gc.collect()
        started = time.perf_counter()
        run = tl.sweep(model, data, thinking=THINKING, response=RESPONSE, out=folder, progress=False, **SAMPLING)
        elapsed = time.perf_counter() - started
    return elapsed, run, [model.chat.prompt(question, Request()).ids for question in questions]


def time_sweep() -> dict[str, Any]:
    model = random_model.ours(SMALL)
    time_our_sweep(model)  # compiles the kernels; no prompt is ever used again
    elapsed, run, texts = sorted((time_our_sweep(model) for _ in range(3)), key=lambda result: result[0])[1]
    ids = {"close": model.chat.markers.end.id, "eos": model.chat.eos[0]}
    usual, cells, tokens = random_model.theirs(SMALL), {}, 0
    baseline.generate_cell(usual, texts, 4, 4, **ids, do_sample=True, max_new_tokens=16, **SAMPLING)
    for thinking in THINKING:
        for response in RESPONSE:
            options = {"do_sample": True, "max_new_tokens": thinking + response + 2, **SAMPLING}
            outputs, cells[thinking, response] = baseline.generate_cell(
                usual, texts, thinking, response, **ids, **options
            )
            tokens += sum(map(len, outputs))
    if abs(tokens / run.cost.per_cell_tokens - 1) > 0.01:
        raise SystemExit(
            f"the baseline made {tokens:,} tokens, but the sweep's cells hold {run.cost.per_cell_tokens:,}"
        )
    per_cell, per_budget = sum(cells.values()), sum(cells[thinking, RESPONSE[-1]] for thinking in THINKING)
    return {
        "seconds": elapsed,
        "per_cell_seconds": per_cell,
        "per_thinking_budget_seconds": per_budget,
        "speedup": per_cell / elapsed,
        "speedup_per_thinking_budget": per_budget / elapsed,
        **run.cost._asdict(),
    }


def bfloat16_agreement(problems: int = 200) -> dict[str, float]:
    """How often a cell of a demo sweep holds the very tokens of direct generation."""
    model, data, shares = tl.load_model("demo", backend="cuda"), tl.load_dataset("demo", limit=problems), {}
    for label, temperature in (("greedy", 0), ("sampled", 0.6)):
        with tempfile.TemporaryDirectory() as folder:
            grid = {"thinking": [0, 32, 64, 128, 256], "response": [16, 32]}
            run = tl.sweep(model, data, **grid, temperature=temperature, out=folder, progress=False)
            same = []
            for (thinking, response), rows in run.samples.groupby(["thinking_budget", "response_budget"]):
                fields = {"reasoning_max_tokens": thinking, "response_max_tokens": response, "temperature": temperature}
                direct = model.generate([problem.question for problem in data], seed=rows.seed, **fields)
                same += [
                    out == run.completion(p.id, 0, thinking, response) for p, out in zip(data, direct, strict=True)
                ]
        shares[label] = float(np.mean(same))
    return shares | {"rows": len(same)}


def main() -> None:
    gc.freeze()  # spares our timings the collector's walks through torch and transformers, which a sweep never loads
    bandwidth = gpu_operators.copy_bandwidth()
    parts: dict[str, Callable[[], Any]] = {
        "check": check,
        "reorder": lambda: [gpu_operators.time_reorder(*shape) for shape in gpu_operators.REORDER_SHAPES],
        "limit": lambda: [gpu_operators.time_limit(width) for width in (1, 5)],
        "decode": lambda: [time_decode(random_model.ours(name), *case, bandwidth) for name, *case in DECODES],
        "shared_prefix": lambda: time_decode(random_model.ours(SMALL), 256, 4096, bandwidth, forks=8),
        "against_pytorch": lambda: [row for name in random_model.SHAPES for row in against_pytorch(name, bandwidth)],
        "large_batches": lambda: [
            row for name in random_model.OTHER_SHAPES for row in against_pytorch(name, bandwidth, OTHER_BATCHES)
        ],
        "experts": lambda: [row for name in random_model.MIXTURES for row in time_experts(name, bandwidth)],
        "real_lengths": lambda: real_lengths.time_real_lengths(bandwidth),
        "real_traces": lambda: (
            results.get("real_traces", {}) | {name: real_traces.time_model(name) for name in arguments.traces_on}
        ),
        "equal_lengths": lambda: [
            row for shape in real_traces.EQUAL_SHAPES for row in real_traces.time_equal_lengths(*shape)
        ],
        "top_p": gpu_operators.time_top_p,
        "penalties": lambda: time_penalties(bandwidth),
        "logprobs": lambda: time_logprobs(bandwidth),
        "probes": real_lengths.time_probes,
        "prefill": lambda: time_prefill(random_model.ours(SMALL), 64),
        "architectures": lambda: [
            row
            for name in random_model.ARCHITECTURES | random_model.OTHER_ARCHITECTURES
            for row in time_architecture(name, bandwidth)
        ],
        "stateful_sweep": stateful_sweep.time_stateful_sweep,
        "bfloat16_agreement": bfloat16_agreement,
        "sweep": time_sweep,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, help="run only these parts")
    shapes = list(real_traces.SHAPES)
    parser.add_argument("--traces-on", nargs="+", choices=shapes, default=shapes, help="the shapes for real_traces")
    parser.add_argument("--commit", help="the commit to record, where this copy has no git history")
    arguments = parser.parse_args()
    setting = {
        "card": torch.cuda.get_device_name(),
        "versions": {module.__name__: module.__version__ for module in (tl, cupy, torch, transformers)},
        "cuda": cupy.cuda.runtime.runtimeGetVersion(),
        "commit": arguments.commit or _commit(),
        "weights": "random",
        "copy_terabytes_per_s": bandwidth / 1e12,
    }
    print(json.dumps(setting), flush=True)
    results = json.loads(RECORD.read_text()) if arguments.only and RECORD.exists() else {}
    for name in arguments.only or parts:
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        results[name] = json.loads(json.dumps(parts[name]()), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(name, json.dumps(results[name]), flush=True)
        recorded = results.get("recorded", {}) | {name: {key: setting[key] for key in ("card", "commit")}}
        results = setting | {part: results[part] for part in parts if part in results} | {"recorded": recorded}
        RECORD.write_text(json.dumps(results, indent=2) + "\n")


def _commit() -> str | None:
    done = subprocess.run("git rev-parse --short HEAD", shell=True, cwd=ROOT, capture_output=True, text=True)
    return done.stdout.strip() or None


if __name__ == "__main__":
    main()
