"""Compares seven ways to end SmolLM3-3B's thinking on GSM8K, and writes the chart, the table and the report.

    python results/smollm3-gsm8k/endings.py gsm8k_test.jsonl ~/smollm3-endings

If it is interrupted, run it again and it continues. The run's folder holds the benchmark's text, and what is written
beside this file does not.
"""

import argparse
from pathlib import Path

import thinklab as tl
from thinklab.analysis import format_summary
from thinklab.views.charts import save_chart
from thinklab.views.report import Report, ReportOptions, build_document, html

HINT = "\n\nTime is nearly up, so I will finish this step and give the answer.\n"
RULES = [
    tl.Rule("operator", label="the model's own closing"),
    tl.Rule("operator", inject="</think>", label="the bare marker"),
    tl.Rule("vllm", label="what vLLM can inject"),
    tl.Rule("operator", grace=64, label="a grace of 64 tokens"),
    tl.Hint(HINT, at=0.7, label="a hint at 70%"),
    tl.Bias({"</think>": 24}, start=0.7, ramp=True, label="a ramp from 70%"),
    "off",
]
THINKING, RESPONSE = [128, 384, None], 512

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", help="GSM8K's test.jsonl")
parser.add_argument("run", type=Path, help="the run's folder, outside the repository")
parser.add_argument("--problems", type=int, default=100, help="fewer make a pilot, whose rows then count")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
parser.add_argument("--to", type=Path, default=Path(__file__).parent, help="the folder for the chart and the report")
arguments = parser.parse_args()

model = tl.load_model(arguments.model, backend="int8")
data = tl.load_dataset(arguments.data, limit=arguments.problems)
grid = {"thinking": THINKING, "response": RESPONSE, "rules": RULES, "max_tokens": 4096}
run = tl.sweep(model, data, **grid, template_date="2027-01-01", out=arguments.run)
print(format_summary(run.summary()))

# The table keeps no text of the benchmark. A right answer would give away its gold, so it becomes the word "right".
table = run.samples.drop(columns="reply")
table["predicted"] = table.correct.map({True: "right", False: "wrong"}).where(table.predicted.notna())
save_chart(run, arguments.to / "endings.png", title=f"{run.settings['model']['name'].split('/')[-1]} on {data.name}")
table.to_parquet(arguments.to / "endings.parquet", compression="zstd")
[(path, page)] = html.write(
    build_document(Report(run, ReportOptions()))._replace(traces={}), arguments.to / "report.html"
).items()
path.write_bytes(page)
