"""Turn a source of problems into a dataset."""

import json
from pathlib import Path
from typing import Any

from thinklab.shipped import DEMO_PROBLEMS
from thinklab.tasks.problems import FIELDS, Dataset, Problem


def load_dataset(source: Any, *, limit: int | None = None, seed: int = 0, kind: str | None = None) -> Dataset:
    """Load "demo", a JSONL file, a list of dicts or problems, or a dataset."""
    if isinstance(source, Dataset):
        return source[:limit]
    name, prompt, rows = "problems", None, source
    if isinstance(source, str | Path):
        path = DEMO_PROBLEMS if source == "demo" else Path(source)
        name, prompt = ("demo", "{question}") if source == "demo" else (path.name, None)
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    problems = [
        row
        if isinstance(row, Problem)
        else Problem(
            str(row.get("id", f"p{place}")),
            row["question"],
            str(row["answer"]).split("####")[-1].strip(),
            kind or row.get("kind", "math"),
            {key: value for key, value in row.items() if key not in FIELDS},
        )
        for place, row in enumerate(rows)
    ]
    return Dataset(problems[:limit], name=name, prompt=prompt)
