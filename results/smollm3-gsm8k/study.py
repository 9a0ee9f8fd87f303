"""Compares seven ways to end SmolLM3-3B's thinking on GSM8K.

    python results/smollm3-gsm8k/study.py gsm8k_test.jsonl ~/smollm3-endings

If it is interrupted, run it again and it continues. The folder gets the run, which holds the benchmark's text. Beside
that it gets a chart, a table and a report, which do not.
"""

import argparse
from pathlib import Path

import thinklab as tl
from thinklab.analysis import format_summary
from thinklab.views.charts import save_chart

HINT = "\n\nTime is nearly up, so I will finish this step and give the answer.\n"
RULES = [
    tl.Rule("operator", label="the model's own closing"),
    tl.Rule("operator", inject="</think>", label="the bare marker"),
    tl.Rule("vllm", label="what vLLM can inject"),
    tl.Rule("operator", grace=64, label="a grace of 64 tokens"),
    tl.Hint(HINT, at=0.7, label="a hint at 70%"),
    tl.Bias({"</think>": 28}, start=0.7, ramp=True, label="a ramp from 70%"),  # at 20 it closed none of four traces
    "off",
]
# The model thinks for about 500 tokens (the median), and responds in about 160.
GRID = {"thinking": [128, 512, None], "response": 768, "max_tokens": 4096}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", help="GSM8K's test.jsonl")
parser.add_argument("folder", type=Path, help="where the run and its results go, outside the repository")
parser.add_argument("--problems", type=int, default=100, help="fewer make a pilot, whose rows then count")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
parser.add_argument("--title", default="SmolLM3-3B on GSM8K")
arguments = parser.parse_args()
folder = arguments.folder

model = tl.load_model(arguments.model, backend="int8")
data = tl.load_dataset(arguments.data, limit=arguments.problems)
run = tl.sweep(model, data, **GRID, rules=RULES, template_date="2027-01-01", out=folder / "run")
print(format_summary(run.summary()))

save_chart(run, folder / "accuracy.png", title=arguments.title, tolerance=None)
run.report(folder / "report.html", traces=False)
# A right answer would give away its gold, so it becomes the word "right".
table = run.samples.drop(columns="reply")
table["predicted"] = table.correct.map({True: "right", False: "wrong"}).where(table.predicted.notna())
table.to_parquet(folder / "samples.parquet", compression="zstd")
