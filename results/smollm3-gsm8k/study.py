"""Runs the study, and writes its chart, report and table beside this file.

Run it in a folder that holds gsm8k_test.jsonl. If it is interrupted, run it again and it continues.
"""

from pathlib import Path

import thinklab as tl
from thinklab.views.charts import save_chart

model = tl.load_model("HuggingFaceTB/SmolLM3-3B", backend="int8")
data = tl.load_dataset("gsm8k_test.jsonl", limit=100)
run = tl.sweep(
    model,
    data,
    thinking=[0, 128, 256, 512, None],  # None is unlimited
    response=[128, 256, 384],
    rules=[tl.Rule("operator", inject="</think>"), tl.Rule("operator", inject="\n</think>\n\n"), "off"],
    max_tokens=4096,
    out="results/smollm3",
)

here = Path(__file__).parent
run.report(here / "report.md")

# The table keeps no text of the benchmark. A right answer would give away its gold, so it becomes the word "right".
table = run.samples.drop(columns="reply")
table["predicted"] = table.correct.map({True: "right", False: "wrong"}).where(table.predicted.notna())
table.to_parquet(here / "samples.parquet", compression="zstd")
save_chart(table, here / "accuracy.png", "budget", response=384, title="SmolLM3-3B on GSM8K")
