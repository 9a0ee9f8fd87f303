"""Records the greedy demo sweep on the float32 CPU reference, which the GPU tests compare the cuda back end with."""

import json
import tempfile
from pathlib import Path

import thinklab as tl

PROBLEMS, THINKING, RESPONSE = 500, [0, 16, 32, 64, 96, 128, 192, None], [16, 24, None]
RESULT = Path(__file__).parents[1] / "results" / "benchmarks" / "demo_cpu_table.json"


def main() -> None:
    model = tl.load_model("demo", backend="paddle", device="cpu", think_truncate_prompt="</think>")
    data = tl.load_dataset("demo", limit=PROBLEMS)
    with tempfile.TemporaryDirectory() as folder:
        summary = tl.sweep(model, data, thinking=THINKING, response=RESPONSE, temperature=0, out=folder).summary()
    accuracy = summary["accuracy"].round(4).to_numpy().reshape(len(THINKING), len(RESPONSE)).tolist()
    table = {"note": "Demo model on synthetic problems", "problems": PROBLEMS, "thinking": THINKING}
    RESULT.write_text(json.dumps(table | {"response": RESPONSE, "accuracy": accuracy}) + "\n")


if __name__ == "__main__":
    main()
