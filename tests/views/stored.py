"""Run folders of a made-up model, written as a sweep writes them, for reports and the explorer to read."""

import dataclasses

import numpy as np

from thinklab.core.cell import Cell
from thinklab.core.completion import Outcome
from thinklab.core.problem import Problem
from thinklab.models.opening import Opening
from thinklab.rules.grid import Grid
from thinklab.run import Run
from thinklab.runs.manifest import Manifest, Order, describe_problems
from thinklab.runs.record import OFF_TRUNK, TRUNK, Branch, Record, Row
from thinklab.runs.settings import RunSettings
from thinklab.runs.writer import Writer, lock_folder
from thinklab.sweeps.prepare import describe_machine

NOTE = "Made-up model on synthetic problems"
CHINESE = "小明有三个苹果"
# Markup of every format that we write. Were any of it obeyed, a test would see the effect.
HOSTILE = (
    '=1+1 </pre></script></style><script>window.pwned=1</script><img src=x onerror="window.pwned=1"> "\'><b id=pwned> '
    "$x^2$ \\(y\\) \\input{nowhere} %&#_~^^41 {{7*7}} [link](page) ![i](x) **bold** `code` a|b www.example.test "
    f"{CHINESE}\n\n# heading\n```\n\x1b[31m\u202e"
)
_WORDS = [f" step{number}".encode() for number in range(97)]


def store(
    folder,
    *,
    problems=12,
    samples=2,
    thinking=(0, 8, 20, None),
    response=(None,),
    rules=("operator", "off"),
    finished=None,
    hostile=False,
    length=24,
    reply_words=1,
    vocabulary=_WORDS,
    seed=0,
    **settings,
):
    """Stores a run whose first `finished` problems are done.

    Problem i is solved after `length` * (i % 4) / 4 tokens and thinks for up to 2 * `length`. Every sixth problem turns
    wrong if it thinks to the end, and every fifth leaks when it is cut.
    """
    extra = HOSTILE if hostile else ""
    questions = [
        Problem(
            f"{extra}p{i}", f"{extra}What is {i} less {2 * i}?", str(-i), "math", {f"{extra}level": f"{extra}{i % 2}"}
        )
        for i in range(problems)
    ]
    recorded = {
        "model": {"name": f"{extra}made-up", "think_start": "<think>", "think_end": "</think>"},
        "opening": dataclasses.asdict(Opening(False, 0, [1, 1], has_switch=True, off_suffix="", sequence=None)),
        "dataset": describe_problems(f"{extra}sums", questions),
        "sampling": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        "seed": seed,
        "samples": samples,
        "max_tokens": 32768,
        "system": extra or None,
        "prompt": "{question}",
        "grader": "auto",
        "note": extra + NOTE,
        **describe_machine("CPU"),
    }
    manifest = Manifest(RunSettings.of(recorded | settings))
    grid = Grid.checked(
        [{"kind": r, "label": extra + r} for r in rules] if hostile else rules, thinking, response, samples
    )
    manifest.add(Order(grid, [question.id for question in questions], 0), questions)
    random, limit = np.random.default_rng(seed), manifest.settings.max_tokens

    def drawn(count):
        return [vocabulary[n] for n in random.integers(len(vocabulary), size=count)]

    with lock_folder(folder):
        writer = Writer(folder, manifest)
        for index, problem in enumerate(questions[:finished]):
            for sample in range(samples):
                words = drawn(length + random.integers(1, length + 1))
                trunk = [b"<think>", *([extra.encode()] if hostile else []), *words]
                padding = drawn(reply_words)
                record = Record(problem.id, sample, index, [_branch(TRUNK, 0, trunk)], generated_tokens=len(trunk))
                for rule in grid.rules:
                    for budget in grid.thinking_budgets(rule):
                        _fork(record, grid, rule, budget, index, length * (index % 4) / 4, padding, extra, limit)
                writer.add([record])
        writer.finish()
    return Run(folder)


def _branch(parent, at, pieces):
    return Branch(parent, at, 0, [len(piece) for piece in pieces], pieces)


def _fork(record, grid, rule, budget, index, need, padding, extra, limit):
    whole, off = len(record.branches[0].pieces), not rule.thinks
    cut = budget is not None and budget < whole
    kept = 0 if off else budget if cut else whole
    right = kept >= need and not (kept == whole and index % 6 == 5)
    predicted = str(-index) if right else f"{extra}{index + 1}"
    leak = [b" and so", b"</think>"] if cut and index % 5 == 4 else []
    reply = [b"So", *padding, f" {predicted}".encode()]
    close = [] if off else [b"</think>"]
    record.branches.append(_branch(OFF_TRUNK if off else 0, kept, [*close, *leak, *reply, b""]))
    for response in grid.response:
        count = min(len(leak + reply), response or len(leak + reply))
        total, ended = kept + len(close) + count + 1, count == len(leak + reply)
        answered = ended and total <= limit
        outcome = Outcome(
            thinking_tokens=kept,
            response_tokens=count,
            total_tokens=total,
            thinking_end="off" if off else "budget" if cut else "natural",
            finish_reason="stop" if answered else "length" if ended else "response_budget",
            reply=b"".join(reply[: max(count - len(leak), 0)]).decode(),
            leaked=bool(leak) and count >= len(leak),
            reopened=False,
            close_at=kept,
            reply_at=kept + len(close),
            injected=((kept, kept + 1),) if cut else (),
            eos_id=0,
        )
        row = Row(len(record.branches) - 1, outcome, predicted if answered else None, right and answered)
        record.rows[Cell(rule.label, budget, response)] = row
