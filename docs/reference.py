"""Writes docs/reference.md from the docstrings of the public calls: `python docs/reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import thinklab as tl
from thinklab import analysis

PAGE = Path(__file__).with_suffix(".md")
SETUP = """\
import numpy as np

import thinklab as tl
import thinklab.analysis, thinklab.server, thinklab.views.charts, thinklab.views.report

model, data = tl.load_model("demo"), tl.load_dataset("demo", limit=4)
run = tl.sweep(model, data, thinking=[0, 32, None], samples=2)
"""
_RUN = "summary recommend best efficiency traces plot report explore completion pareto per_problem sample_more regrade"
SECTIONS = {
    "Models": "load_model Model Model.generate Model.close Completion connect audit server.serve server.running",
    "Problems and grades": "load_dataset Dataset Dataset.to_frame Problem grade Grade Judge Agreement",
    "Sweeps": "sweep import_traces load_run Rule Rule.injecting Rule.request_fields Rule.to_json Effort Prompted",
    "Softer endings": "Hint Bias",
    "Early exits": "EarlyExit Probe Run.probes",
    "Runs": "Run " + " ".join(f"Run.{name}" for name in _RUN.split()),
    "Several runs": "compare check plot views.charts.save_chart views.report.write_report",
    "Studies": "Study Study.summary Study.compare Study.plot Study.report",
    "Tables of samples": " ".join(f"analysis.{name}" for name in analysis.__all__ if name != "compare"),
    "Operators": "ThinkingBudgetLogitsProcessor ThinkingBudgetLogitsProcessor.reset "
    + " ".join(f"ops.{name}" for name in tl.ops.__all__),
    "Errors": "ThinklabError errors.InputError errors.BackendError ThinklabWarning",
}


def calls() -> dict[str, Any]:
    return {name: resolve_name(f"thinklab.{name}") for names in SECTIONS.values() for name in names.split()}


def parts(call: Any) -> dict[str, str]:
    """A docstring's sections by their heading. What comes before the first has none."""
    text, *rest = re.split(r"\n\n(Args|Attributes|Example):\n", inspect.getdoc(call) or "")
    return {"": text} | {name: textwrap.dedent(body) for name, body in zip(rest[::2], rest[1::2], strict=True)}


def signature(call: Any) -> inspect.Signature:
    parameters = (each for each in inspect.signature(call).parameters.values() if each.name != "self")
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def entry(name: str, call: Any) -> Iterator[str]:
    found = parts(call)
    yield f"### {name}"
    if "Example" in found:
        line = f"{call.__name__}{signature(call)}"
        yield f"```text\n{textwrap.fill(line, 116, subsequent_indent='    ')}\n```"
    yield found[""]
    for section, heading in (("Args", "Argument"), ("Attributes", "Attribute")):
        if rows := re.findall(r"^(\w+): (.+(?:\n .+)*)", found.get(section, ""), re.MULTILINE):
            lines = (f"| `{key}` | {' '.join(text.split())} |" for key, text in rows)
            yield "\n".join([f"| {heading} | Meaning |", "| --- | --- |", *lines])
    if "Example" in found:
        yield f"```python\n{found['Example']}\n```"


def render() -> str:
    blocks = [
        "# Reference",
        "These are the public calls of the package `thinklab`. `help()` shows the same text, and\n"
        "`python docs/reference.py` writes this page from it. The examples assume these lines:",
        f"```python\n{SETUP}```",
    ]
    found = calls()
    for heading, names in SECTIONS.items():
        blocks += [f"## {heading}", *(block for name in names.split() for block in entry(name, found[name]))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
