"""What drafts gain on the int8 back end, for four real traces at once.

python -m benchmarks.int8_drafts

The model has six layers of SmolLM3-3B's shape, with random weights, and the traces' vocabulary. After the sampler has
done its usual work, each draw is replaced by the trace's next token. It takes about two minutes of processor time.
"""

import dataclasses
import gzip
import json
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tests.engine.reference import SMOLLM3
from tests.shared_data import ROOT
from thinklab.budgets.request import Request
from thinklab.chat.files import ModelFiles
from thinklab.chat.prompts import load_chat
from thinklab.engine import sampler
from thinklab.engine.backends import draw
from thinklab.engine.backends.host import cpu_threads
from thinklab.engine.backends.int8.backend import Int8Backend
from thinklab.engine.config import parse_config
from thinklab.engine.loading import start_engine
from thinklab.engine.model import Model
from thinklab.engine.options import EngineOptions

TRACES, LAYERS, CONTEXT = 4, 6, 2048
RESULT = Path(__file__).parents[1] / "results" / "benchmarks" / "int8_drafts.json"


class RandomTensors:
    def __init__(self) -> None:
        self._values = 0.02 * np.random.default_rng(0).standard_normal(10_000_019, np.float32)

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"

    def read(self, name: str, *shape: int) -> Any:
        # The last gain makes the logits about as peaked as a trained model's. Flat ones are slow to sample from.
        gain = 8 if name == "model.norm.weight" else 1
        return np.resize(self._values, shape) if len(shape) > 1 else np.full(shape, gain, np.float32)


def main() -> None:
    chat = load_chat(ModelFiles(ROOT / "models" / "Qwen3-0.6B"), CONTEXT)
    layers = {"num_hidden_layers": LAYERS, "no_rope_layers": SMOLLM3["no_rope_layers"][:LAYERS]}
    config = parse_config(SMOLLM3 | layers | {"vocab_size": chat.vocabulary_size}, "SmolLM3-3B")
    chat, engine = start_engine(Int8Backend, config, RandomTensors(), chat, EngineOptions(CONTEXT))
    model = Model("SmolLM3-3B's shape", chat, engine, {})
    lines = gzip.decompress((ROOT / "traces" / "gsm8k_qwen3_0.6b.jsonl.gz").read_bytes()).splitlines()
    rows = [json.loads(line) for line in lines[:TRACES]]
    prompts = [chat.prompt(row["question"], Request()).ids for row in rows]
    traces = [[*chat.vocabulary.encode(row["output"]), chat.eos[0]] for row in rows]
    script = np.array([np.resize(prompt + trace, CONTEXT) for prompt, trace in zip(prompts, traces, strict=True)])

    def forced(*arguments: np.ndarray) -> np.ndarray:
        *_, seeds, positions = arguments
        sampler.sample(*arguments)
        return script[seeds, positions]

    def seconds() -> float:
        engine.reset()
        started = time.process_time()
        with mock.patch.object(draw, "sample", forced):
            outputs = model.generate(prompts, seed=range(TRACES), temperature=0.6, top_k=0, top_p=0.95)
        assert [output.token_ids for output in outputs] == traces
        return time.process_time() - started

    model.generate(prompts, max_tokens=2)  # compiles the kernels
    drafted = seconds()
    engine.backend.capacity = dataclasses.replace(engine.backend.capacity, drafts=0)
    undrafted = seconds()
    result = {
        "threads": cpu_threads(),
        "parameters": config.parameters,
        "tokens": sum(map(len, traces)),
        "accepted_drafts": engine.counts.accepted_drafts,
        "processor_seconds": round(drafted, 1),
        "undrafted_processor_seconds": round(undrafted, 1),
        "over_undrafted": round(undrafted / drafted, 2),
    }
    print(json.dumps(result, indent=2))
    RESULT.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
