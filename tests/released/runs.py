"""The calls that made the stored runs in this folder."""

import thinklab as tl

GRID = {"thinking": [0, 12, None], "response": [3, None], "progress": False}
RULES = ["operator", tl.Rule("wait", waits=1, label="patient"), tl.Rule("llamacpp", "So,"), "off"]
LOG = [
    {"id": "a", "question": "Ann has 5 cups. Ann gets 13 more.", "gold": "18", "output": output}
    for output in (
        "<think>\nAnn has 5 and gets 13. 5 + 13 = 18.\nSo it is 18.\n</think>\n\nThat makes \\boxed{18}.",
        "<think>\nAnn has 5 and gets 13. 5 + 13 = 17, 时间. Let me check that again.\n</think>\n\n\\boxed{17}",
    )
]


def local(model, out, **changes):
    options = GRID | {"rules": RULES, "max_tokens": 120, "seed": 7} | changes
    return tl.sweep(model, tl.load_dataset("demo", limit=3), out=out, **options)


def imported(out, **changes):
    return tl.import_traces(LOG, tokenizer="demo", out=out, **GRID | changes)


def rows_of(run):
    """Each row of the samples as JSON values, with its tokens and its thinking."""
    rows = run.samples.astype(object).where(run.samples.notna(), None).to_dict("records")
    for row in rows:
        cell = row["thinking_budget"], row["response_budget"], row["rule"], row.get("setting")
        output = run.completion(row["problem_id"], row["sample"], *cell)
        row |= {"token_ids": output.token_ids, "thinking": output.thinking}
    return rows


def generated_by(model, call):
    before = model.engine.counts.generated_tokens
    return call(), model.engine.counts.generated_tokens - before
