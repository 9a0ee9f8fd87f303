"""The part of gpu.py that times drafts on real reasoning.

The weights are random, so after the sampler has done its usual work, a kernel replaces each draw by the next token of
a real trace. The drafter sees only its own request's accepted tokens, as it always does.
"""

import gc
import gzip
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import cupy
import numpy as np

import thinklab as tl
from benchmarks import pytorch_parts, random_model
from benchmarks.real_lengths import BUDGETS
from tests.shared_data import ROOT
from thinklab.chat.files import ModelFiles
from thinklab.engine.backends.cuda import backend as cuda
from thinklab.engine.backends.cuda.draft_plan import PASS_TOKENS, Room
from thinklab.engine.step import Step
from thinklab.models.loading import load_chat
from thinklab.models.prompts import Chat
from thinklab.ops.kernels import kernel_source
from thinklab.rules.request import Request

LONGEST_THINKING = 16_000  # longer traces are often loops, which would flatter the drafts
TRACES = {  # the file, and the end of the model's name. The drafter was fitted to none of these
    "MATH-500": ("math500_r1_qwq", ""),
    "AIME": ("aime25_r1distill_qwq", "1.5B"),
    "GSM8K": ("gsm8k_qwen3_0.6b", ""),
}
SHAPES = "R1-Distill-1.5B", "Qwen3-4B", "R1-Distill-7B"
# The shape, and whether it is deterministic.
EQUAL_SHAPES = [("Qwen3-0.6B", False), ("R1-Distill-1.5B", True), ("Qwen3-30B-A3B, 16 layers", False)]
EQUAL_BATCHES = [(4, 400), (16, 800), (64, 400), (128, 400)]  # requests, and the tokens of each
_KEY_TOKENS = 10  # of a prompt: enough to hold the question's number
_FORCE = cupy.RawKernel(
    kernel_source("common.cuh")
    + """extern "C" __global__ void force(const int* positions, const bool* stop_flags, long long* sampled,
        long long* next_tokens, const int* places, const unsigned* skips, const int* script, const int2* spans,
        int width) {
      await_inputs();
      const int draw = places ? places[blockIdx.x] : blockIdx.x, row = draw / width;
      if (draw < 0 || stop_flags[row] || sampled[draw] < 0) return;
      const int position = positions[row] + draw % width - __popc(skips[blockIdx.x]);
      sampled[draw] = next_tokens[draw] = script[min(spans[row].x + position, spans[row].y)];
    }""",
    "force",
    options=("--std=c++17",),
)


class Trace(NamedTuple):
    question: str
    thinking: list[int]
    response: list[int]


class Timing(NamedTuple):
    seconds: float
    tokens: int
    passes: np.ndarray  # the batch and the sum of its contexts, of each decode pass if there were no drafts


@cache
def qwen_chat() -> Chat:
    return load_chat(ModelFiles(ROOT / "models" / "Qwen3-0.6B"), 40_960)


@cache
def read_traces(file: str, model: str = "") -> list[Trace]:
    if not (path := ROOT / "traces" / f"{file}.jsonl.gz").exists():
        raise SystemExit(f"{path.name} is absent: set THINKLAB_TEST_DATA to the folder that holds traces/")
    traces, encode = [], qwen_chat().vocabulary.encode
    for row in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        if row["model"].endswith(model):
            thinking, _, response = row["output"].removeprefix("<think>").partition("</think>")
            traces.append(Trace(row["question"], encode(thinking)[:LONGEST_THINKING], encode(response or "\n\nNo.")))
    return traces


@contextmanager
def forcing(model: tl.Model, prompts: list[list[int]], traces: list[Trace]) -> Iterator[list[tuple[Step, Any]]]:
    """Makes each prompt go on with its trace, and a fork with that trace's response. It lists the bursts."""
    backend, markers, bursts = model.engine.backend, model.chat.markers, []
    script, places = [], {}
    for prompt, trace in zip(prompts, traces, strict=True):
        first, close = len(script), len(script) + 1 + len(trace.thinking)
        script += [markers.start.id, *trace.thinking, markers.end.id, *trace.response, model.chat.eos[0]]
        places[tuple(prompt[:_KEY_TOKENS])] = first - len(prompt), close, len(script) - 1
    assert len(places) == len(prompts)
    on_gpu, spans, known = cupy.asarray(script, np.int32), cupy.zeros((backend.capacity.rows, 2), np.int32), {}
    real_start, real_sample = backend.start, cuda.sample

    def span_of(text: list[int]) -> tuple[int, int]:
        if id(text) not in known:
            offset, close, last = places[tuple(text[:_KEY_TOKENS])]
            if markers.end.id in text:
                offset = close - text.index(markers.end.id)
            known[id(text)] = (offset, last), text  # holding the text keeps its id its own
        return known[id(text)][0]

    def start(step: Step) -> Any:
        spans[: len(step.texts)].set(np.array([span_of(text) for text in step.texts], np.int32), backend._stream)
        wait = real_start(step)
        return lambda: bursts.append((step, wait())) or bursts[-1][1]

    def sample(launch: Any, logits: Any, draws: int, width: int, *arrays: Any, scoring: Any) -> None:
        real_sample(launch, logits, draws, width, *arrays, scoring=scoring)
        launch(_FORCE, (draws,), 1, *arrays[-6:], on_gpu, spans, width)

    cupy.cuda.Device().synchronize()
    model.engine.reset()  # no graph may keep an earlier script, and no page an earlier run's tokens
    with mock.patch.object(backend, "start", start), mock.patch.object(cuda, "sample", sample):
        yield bursts


def time_sweep(model: tl.Model, traces: list[Trace], budgets: tuple[int | None, ...] = (None,)) -> Timing:
    """All of `tl.sweep`, grading and the run folder included."""
    questions = [f"{number:03}. {trace.question}" for number, trace in enumerate(traces)]
    data = tl.Dataset([tl.Problem(f"p{i}", question, "1") for i, question in enumerate(questions)], prompt="{question}")
    prompts = [model.chat.prompt(question, Request()).ids for question in questions]
    grid = {"thinking": list(budgets), "max_tokens": 2 * LONGEST_THINKING, "grader": "exact"}
    grid |= {"temperature": 0.6, "top_k": 0 if model.name.startswith("R1") else 20, "top_p": 0.95}  # their defaults
    with tempfile.TemporaryDirectory() as folder, forcing(model, prompts, traces) as bursts:
        gc.collect()
        started = time.perf_counter()
        run = tl.sweep(model, data, **grid, out=folder, progress=False)
        elapsed = time.perf_counter() - started
        for number, trace in enumerate(traces):
            expected = [*trace.thinking, model.chat.markers.end.id, *trace.response]
            assert run.completion(f"p{number}").token_ids[1:-1] == expected
    passes = [np.zeros((0, 2))]
    for step, result in bursts:
        if not step.prefill.any():
            ahead = np.arange(result.counts.max())[:, None]
            live = ahead < result.counts
            passes.append(np.stack([live.sum(axis=1), (live * (step.starts + 1 + ahead)).sum(axis=1)], axis=1))
    print(f"  {model.name}, {len(budgets)} budgets, {run.cost.generated_tokens:,} tokens: {elapsed:.1f} s", flush=True)
    return Timing(elapsed, run.cost.generated_tokens, np.concatenate(passes))


def pytorch_seconds(name: str, passes: np.ndarray) -> float:
    """Passes of about one batch size are timed together, at their mean batch and context."""
    config, (batches, keys) = random_model.config_of(name), passes.T
    groups, total = np.digitize(batches, [2, 3, 4, 6, 9, 13, 19, 28, 42, 64]), 0.0
    for group in np.unique(groups):
        among = groups == group
        batch = round(batches[among].mean())
        context = round(keys[among].mean() / batch)
        total += among.sum() * pytorch_parts.step_milliseconds(config, batch, context)
    return total / 1000


def warmed(name: str, **options: Any) -> tl.Model:
    """Compiles the kernels: short traces pass through every batch size, and one request through every size of pass."""
    model = random_model.ours(name, qwen_chat(), gpu_memory_fraction=0.45, **options)
    lengths = np.geomspace(30, 300, 128).astype(int)
    pairs = zip(4 * read_traces("gsm8k_r1_qwq"), lengths, strict=False)
    time_sweep(model, [Trace(trace.question, trace.thinking[:length], trace.response[:9]) for trace, length in pairs])
    if options["speculative_tokens"] is None:
        model.engine.reset()  # its graphs force the draws
        planner = model.engine.backend._planner
        for tokens, tiles in product(PASS_TOKENS, planner._tile_counts()):
            room = Room(8, tokens, tiles)
            with mock.patch.object(planner, "choose", lambda step, _, room=room: None if step.prefill.any() else room):
                model.generate([1000] * 300, max_tokens=3)
    return model


def time_case(plain: tl.Model, drafting: tl.Model, traces: list[Trace], pytorch: bool = True) -> dict[str, Any]:
    counts = drafting.engine.counts
    counts.accepted_drafts = counts.drafted_tokens = 0
    undrafted, drafted = time_sweep(plain, traces), time_sweep(drafting, traces)
    case = {
        "requests": len(traces),
        "tokens": drafted.tokens,
        "tokens_a_pass": drafted.tokens / (drafted.tokens - counts.accepted_drafts),
        "seconds": drafted.seconds,
        "undrafted_seconds": undrafted.seconds,
        "over_undrafted": undrafted.seconds / drafted.seconds,
    }
    if pytorch:
        theirs = pytorch_seconds(plain.name, undrafted.passes)
        case |= {"pytorch_seconds": theirs, "over_pytorch": theirs / drafted.seconds}
    print(" ", json.dumps(case), flush=True)
    return case


def time_model(name: str) -> dict[str, Any]:
    """The smallest model also does the cases in which any overhead shows most."""
    plain, drafting = warmed(name, speculative_tokens=0), warmed(name, speculative_tokens=None)
    labels = ["GSM8K"] if name == "R1-Distill-7B" else ["MATH-500", "AIME"]
    cases = {label: time_case(plain, drafting, read_traces(*TRACES[label])) for label in labels}
    if name == "R1-Distill-1.5B":
        sweep = time_sweep(drafting, read_traces(*TRACES["MATH-500"]), tuple(BUDGETS))
        cases["MATH-500"]["sweep_over_evaluation"] = sweep.seconds / cases["MATH-500"]["seconds"]
        rng, lengths = np.random.default_rng(0), np.geomspace(300, 3000, 32).astype(int)
        noise = [Trace("?", rng.integers(1000, 100_000, length).tolist(), [13]) for length in lengths]
        cases["random tokens"] = time_case(plain, drafting, noise, pytorch=False)
    return cases


def time_equal_lengths(name: str, deterministic: bool) -> list[dict[str, Any]]:
    """Short outputs of one length, which are the worst case for drafts: the batch waits for its unluckiest request."""
    gc.collect()
    plain, drafting = (warmed(name, speculative_tokens=count, deterministic=deterministic) for count in (0, None))
    traces, cases = read_traces(*TRACES["MATH-500"]) + read_traces(*TRACES["GSM8K"]), []

    def cut(chosen: list[Trace], tokens: int) -> list[Trace]:
        return [Trace(trace.question, trace.thinking[:tokens], trace.response[:1]) for trace in chosen]

    for requests, tokens in EQUAL_BATCHES:
        chosen = [trace for trace in traces if len(trace.thinking) >= tokens][:requests]
        assert len(chosen) == requests
        time_sweep(plain, cut(chosen, 4))  # these prompts may call for kernels of their own
        case = time_case(plain, drafting, cut(chosen, tokens), pytorch=False)
        cases.append({"model": name, "deterministic": deterministic} | case)
    return cases
