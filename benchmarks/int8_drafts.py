"""What drafts gain on the int8 back end: SmolLM3-3B's real weights, on four GSM8K problems of up to 4,000 tokens.

python -m benchmarks.int8_drafts gsm8k_test.jsonl

It downloads 6 GB, and takes 15 to 30 minutes on two cores.
"""

import argparse
import json
import time
from pathlib import Path

import thinklab as tl
from thinklab.data.dataset import render_prompt
from thinklab.engine.backends.host import cpu_threads
from thinklab.engine.backends.int8.products import products_saturate
from thinklab.rules.request import parse_request

MODEL, PROBLEMS, TARGET = "HuggingFaceTB/SmolLM3-3B", 4, 1.3
RESULTS = Path(__file__).parents[1] / "results" / "benchmarks"


class Generation:
    def __init__(self, questions: list[str], speculative_tokens: int | None) -> None:
        model = tl.load_model(MODEL, backend="int8", speculative_tokens=speculative_tokens, max_model_len=8192)
        model.generate("Say 1 2 1 2 1 2 1 2.", max_tokens=24)  # compiles the kernels
        request = parse_request({"max_tokens": 4000}, model.chat.sampling)
        self.engine, self.figures = model.engine, {"seconds": 0.0, "processor_seconds": 0.0, "steps": 0}
        self.sequences = [model.sequence(question, request, seed) for seed, question in enumerate(questions)]
        for sequence in self.sequences:
            self.engine.add(sequence)

    @property
    def tokens(self) -> list[list[int]]:
        return [sequence.trace.tokens for sequence in self.sequences]

    def step(self) -> None:
        wall, processor = time.perf_counter(), time.process_time()
        self.engine.step()
        self.figures["seconds"] += time.perf_counter() - wall
        self.figures["processor_seconds"] += time.process_time() - processor
        self.figures["steps"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's test split.")
    questions = [render_prompt(problem, None) for problem in tl.load_dataset(parser.parse_args().data, limit=PROBLEMS)]
    drafted, undrafted = Generation(questions, None), Generation(questions, 0)
    # They take turns, so that a machine whose speed varies slows both alike.
    while busy := [each for each in (drafted, undrafted) if each.engine.busy]:
        min(busy, key=lambda each: sum(map(len, each.tokens))).step()
    result = {
        "threads": cpu_threads(),
        "tokens": list(map(len, drafted.tokens)),
        "same_tokens": drafted.tokens == undrafted.tokens,
        "drafted": {name: round(value, 1) for name, value in drafted.figures.items()},
        "undrafted": {name: round(value, 1) for name, value in undrafted.figures.items()},
        "over_undrafted": round(undrafted.figures["seconds"] / drafted.figures["seconds"], 2),
        "target": TARGET,
    }
    print(json.dumps(result, indent=2))
    name = "int8_drafts_without_vnni.json" if products_saturate() else "int8_drafts.json"
    (RESULTS / name).write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
