"""Times an 8-budget sweep on the transformers back end against one batched `generate` for each budget.

    python benchmarks/transformers_sweep.py [--shape Qwen3.5-0.8B] [--problems 64] [--largest 128]

Both sides run the same bfloat16 model object, of a real shape with random weights, on the same prompts. The thinking
budgets are 0 and seven doublings, and the response budget is an eighth of the largest. It takes about 90 seconds on a
GPU, and replaces its shape's entry in results/benchmarks/transformers_sweep.json. `--shape tiny` tries the script out
on a CPU, and records nothing.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # it also runs from a checkout that is not installed

import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import thinklab as tl  # noqa: E402
from benchmarks import baseline  # noqa: E402
from tests.engine.scripted import OPENING  # noqa: E402
from tests.engine.transformers_backend import small  # noqa: E402
from thinklab.shipped import DEMO_MODEL  # noqa: E402

RECORD = ROOT / "results" / "benchmarks" / "transformers_sweep.json"
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
CHAT = {"chat_template": OPENING, "think_truncate_prompt": "</think>"}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
SHAPES = {
    "Qwen3.5-0.8B": dict(zip(_SIZES, (248320, 1024, 3584, 24, 8, 256), strict=True))
    | {"model_type": "qwen3_5_text", "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "Qwen3-0.6B": dict(zip(_SIZES, (151936, 1024, 3072, 28, 16, 128), strict=True))
    | {"model_type": "qwen3", "num_key_value_heads": 8},
    "tiny": small.ARCHITECTURES["qwen3.5"]["text_config"] | {"model_type": "qwen3_5_text", "vocab_size": 9000},
}


def make(shape: str, device: str, folder: str) -> Any:
    """Also saves the demo's tokenizer to `folder`, padded with made-up words so that every output has text to grade."""
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | {"eos_token_id": small.EOS})
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokenizer = json.loads((DEMO_MODEL / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words |= {f"Ġq{token:x}": token for token in range(len(words), config.vocab_size)}
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    return network


def load(shape: str, **chat: str) -> tuple[Any, tl.Model]:
    with tempfile.TemporaryDirectory() as folder:
        network = make(shape, "cpu" if shape == "tiny" else "cuda", folder)
        return network, tl.load_model(network, tokenizer=folder, **CHAT | chat)


def random_questions(rng: np.random.Generator, count: int) -> list[str]:
    """Of 50 to 149 digits."""
    return ["".join(map(str, rng.integers(0, 10, rng.integers(50, 150)))) for _ in range(count)]


def sweep(model: tl.Model, questions: list[str], budgets: list[int], response: int) -> tuple[float, int]:
    """The seconds of all of `tl.sweep`, with grading and saving, and the tokens that its cells hold."""
    problems = [tl.Problem(f"p{i}", question, "1", kind="exact") for i, question in enumerate(questions)]
    data = tl.Dataset(problems, prompt="{question}")
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        run = tl.sweep(model, data, thinking=budgets, response=[response], **SAMPLING, out=folder, progress=False)
        return time.perf_counter() - started, int(run.samples.total_tokens.sum())


def generate(network: Any, prompts: list[list[int]], budget: int, response: int) -> tuple[float, int]:
    """The same for `generate` alone at one budget, with all prompts in one batch."""
    options = {"close": small.CLOSE, "eos": small.EOS, "do_sample": True, "max_new_tokens": budget + response + 2}
    rows, seconds = baseline.generate_cell(network, prompts, budget, response, **options, **SAMPLING)
    return seconds, sum(map(len, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3.5-0.8B")
    parser.add_argument("--problems", type=int, default=64)
    parser.add_argument("--largest", type=int, default=128, help="thinking budget")
    arguments = parser.parse_args()
    thinking, response = [0, *(arguments.largest >> halvings for halvings in range(6, -1, -1))], arguments.largest // 8
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would triple the baseline's time
    network, model = load(arguments.shape)
    questions = random_questions(np.random.default_rng(0), arguments.problems)
    prompts = [small.prompt_of(model, question) for question in questions]
    sweep(model, questions, [0, 2], 2)  # warms both sides up
    generate(network, prompts, 2, 2)
    print("warmed up", flush=True)

    steps = model.engine.counts.steps
    ours, our_tokens = sweep(model, questions, thinking, response)
    steps = model.engine.counts.steps - steps
    print(f"the sweep: {ours:.1f} s in {steps} steps", flush=True)
    theirs, their_tokens = 0.0, 0
    for budget in reversed(thinking):
        seconds, tokens = generate(network, prompts, budget, response)
        theirs, their_tokens = theirs + seconds, their_tokens + tokens
        print(f"generate at budget {budget}: {seconds:.1f} s, and {theirs:.1f} s so far", flush=True)
    if abs(our_tokens / their_tokens - 1) > 0.02:
        raise SystemExit(f"the cells hold {our_tokens:,} and {their_tokens:,} tokens, so the times do not compare")
    result = {
        "device": model.engine.device,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "problems": len(prompts),
        "prompt_tokens": [min(map(len, prompts)), max(map(len, prompts))],
        "thinking": thinking,
        "response": response,
        "tokens_in_cells": our_tokens,
        "sweep_steps": steps,
        "sweep_seconds": round(ours, 2),
        "generate_seconds": round(theirs, 2),
        "sweep_over_generate": round(ours / theirs, 3),
    }
    print(json.dumps(result))
    if arguments.shape != "tiny":
        earlier = json.loads(RECORD.read_text()) if RECORD.exists() else {}
        RECORD.write_text(json.dumps(earlier | {arguments.shape: result}, indent=2) + "\n")


if __name__ == "__main__":
    main()
