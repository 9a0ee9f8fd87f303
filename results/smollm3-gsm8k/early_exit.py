"""Compares early exits with fixed budgets, and writes the chart and the table beside this file.

Run it in a folder that holds gsm8k_test.jsonl. If it is interrupted, run it again and it continues.
"""

from pathlib import Path

import thinklab as tl
from thinklab.views.charts import save_chart

CLOSE = "\n</think>\n\n"  # the model's own closing


def steady(probes: list[tl.Probe], least: float) -> bool:
    """The same answer twice in a row, the second time with some confidence."""
    last = probes[-1]
    return len(probes) > 1 and last.answer is not None and last.answer == probes[-2].answer and last.confidence >= least


model = tl.load_model("HuggingFaceTB/SmolLM3-3B", backend="int8", kv_cache_tokens=60_000)
data = tl.load_dataset("gsm8k_test.jsonl", limit=48)
exits = [
    tl.EarlyExit("agreement", [2, 3, 4], inject=CLOSE, label="agreement"),
    tl.EarlyExit("confidence", [0.8, 0.9, 0.95, 0.99], inject=CLOSE, label="confidence"),
    tl.EarlyExit(steady, [0.8, 0.9, 0.95], inject=CLOSE, label="steady"),
]
fixed = tl.Rule("operator", inject=CLOSE, label="fixed budget")
same = {"response": [384], "max_tokens": 4096, "out": "results/smollm3-exits"}
tl.sweep(model, data, thinking=[0, 128, 256, 384, 512, 768, 1024, None], rules=[fixed], **same)
tl.sweep(model, data, thinking=[None], rules=exits, **same)
run = tl.load_run(same["out"])

here = Path(__file__).parent
save_chart(run, here / "early_exit.png", oracle=True, tolerance=None)
run.report(here / "early_exit.csv")
