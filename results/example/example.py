"""Sweeps the demo model, and writes the example report beside this file."""

from pathlib import Path

import thinklab as tl

run = tl.sweep(
    tl.load_model("demo"),
    tl.load_dataset("demo", limit=500),
    thinking=[0, 16, 32, 64, 96, 128, 160, 192, 224, 256, None],
    response=[16, 24, 32, None],
    rules=["operator", "off"],
    samples=4,
    out="results/example-run",
)
run.report(Path(__file__).with_name("report.html"), tolerance=0.05)
