"""The softer endings on the cuda back end, inside its bursts and with drafts."""

import math

import numpy as np
import pytest

import thinklab as tl
from tests.engine import reference as ref
from tests.engine.test_cuda_determinism import load
from tests.engine.test_cuda_kernels import gpu, random_skips
from tests.sweeps.helpers import completions
from thinklab.core.sampling import Sampling
from thinklab.engine.penalties import Penalties, Seen, draw_places, penalize
from thinklab.rules.policy import LogitBias
from thinklab.rules.request import Request

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")]


@pytest.mark.parametrize(("width", "burst"), [(1, 0), (1, 31), (5, 0), (8, 40)])
def test_biases_give_the_bits_of_the_reference(width, burst):
    import cupy

    from thinklab.engine.backends.cuda.driver import Launcher
    from thinklab.engine.backends.cuda.sampling import Penalizer

    rng, vocabulary, text = np.random.default_rng(0), 1003, [3, 4, 5, 6]
    values = tuple(zip(range(700), rng.standard_normal(700).tolist(), strict=True))
    biases = [None, LogitBias(((4, -math.inf), (9, 2.5))), LogitBias(values, 9999)]
    biases += [LogitBias(values, len(text) + burst + ahead, ramp) for ahead in (-3, 0, 2) for ramp in (0, 1, 7)]
    seen = [Seen(Sampling(repetition_penalty=factor), 0, bias) for bias in biases for factor in (1, 1.3)]
    rows = len(seen)
    since = rng.integers(0, 20, (rows, 256))
    drafted = np.where(np.arange(width - 1) < rng.integers(0, width, (rows, 1)), since[:, 257 - width :], -1)
    owners, before = draw_places(drafted)
    logits = rng.standard_normal((len(owners), vocabulary), np.float32)

    penalizer, found = Penalizer(rows), gpu(logits)
    penalizer.upload(Penalties.of([(each, text) for each in seen]))
    history = np.stack([0 * since, since], axis=2).astype(np.int32)
    skips = random_skips(rng, rows, width)[owners, before].astype(np.uint32)
    places = (owners * width + before).astype(np.int32) if width > 1 else None
    state = np.zeros(rows, bool), np.full(rows, burst, np.int32), history, np.append(drafted, 0), places, skips
    penalizer(Launcher(cupy.cuda.get_current_stream()), found, len(logits), width, *map(gpu, state), history=256)
    for draw, (row, place) in enumerate(zip(owners, before, strict=True)):
        branch = [int(drafted[row, at]) for at in range(place) if not skips[draw] >> (place - 1 - at) & 1]
        fresh = Seen(seen[row].sampling, 0, seen[row].bias)
        if penalties := Penalties.of([(fresh, text + since[row, :burst].tolist() + branch)]):
            logits[draw] = penalize(logits[draw : draw + 1], penalties, drafted[:1, :0])
    np.testing.assert_array_equal(found.get(), logits)


def test_a_ramp_in_bursts_and_drafts_follows_from_the_logits_and_ends_with_the_thinking(demo_data):
    model, plain = load("demo", speculative_tokens=4), load("demo")
    end, line_break = model.chat.markers.end.id, model.chat.vocabulary.encode("\n")[0]
    values = {end: 40.0, line_break: -3.0}
    prompts = [model.chat.prompt(problem.question, Request()).ids for problem in demo_data[:19]]
    fields = {"rule": tl.Bias(values, start=0.25, ramp=True), "reasoning_max_tokens": 80, "max_tokens": 150}
    outputs = model.generate(prompts, temperature=0, **fields)
    assert model.engine.counts.accepted_drafts
    assert {output.thinking_end for output in outputs} == {"natural"}

    whole = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    changed = 0
    for output, rows in zip(outputs, ref.logits_along(plain, whole, list(map(len, prompts))), strict=True):
        for at, scores in enumerate(rows):
            changed += scores.argmax() != output.token_ids[at]
            if 20 <= at <= output.token_ids.index(end):
                scores[list(values)] += np.float32(list(values.values())) * (np.float32(at - 20) / np.float32(60))
            assert scores.argmax() == output.token_ids[at]
    assert changed > 5


def unsure(probes, setting):
    return max(probes[-1].entropies[-7:]) > setting


def test_cells_equal_direct_requests_with_and_without_drafts(demo_data, tmp_path):
    rules = [
        "operator",
        tl.Rule("operator", grace=12),
        tl.Hint("\nTime is up.\n", at=0.6),
        tl.Bias({"has": -math.inf}),
        tl.Bias({"</think>": 20}, start=0.5, ramp=True),
        tl.EarlyExit(unsure, [0.5], every=7, probe_tokens=0),
        tl.EarlyExit("loop", every=16),
    ]
    grid = {"thinking": [0, 37, None], "response": [9], "rules": rules, "temperature": 1.0, "max_tokens": 200}
    model, drafting = load("demo"), load("demo", speculative_tokens=4)
    runs = [
        tl.sweep(each, demo_data[:20], **grid, logprobs=True, direct=direct, out=tmp_path / str(place), progress=False)
        for place, (each, direct) in enumerate([(drafting, False), (model, True), (drafting, True)])
    ]
    forked, *direct = map(completions, runs)
    assert [forked, forked] == direct
    for first, *others in zip(forked, *direct, strict=True):
        np.testing.assert_array_equal([each.logprobs for each in others], [first.logprobs] * 2)
    assert drafting.engine.counts.accepted_drafts
    assert runs[0].samples.groupby("rule").total_tokens.sum().nunique() >= 6


def test_the_loop_exit_is_the_same_inside_a_burst_of_drafts(demo_data):
    model = load("demo", speculative_tokens=7)
    prompt = model.chat.prompt(demo_data[0].question, Request()).ids
    prompt += model.chat.vocabulary.encode("<think>\n")
    sequence = model.sequence(prompt, Request(tl.EarlyExit("loop", every=10), max_tokens=300), 0)
    sequence.seen = Seen(Sampling(), len(prompt), LogitBias(((50, 100.0),)), len(prompt))  # which makes it loop
    with model.exclusive() as engine:
        engine.add(sequence)
        while engine.busy:
            engine.step()
    output = sequence.trace.completion()
    assert (output.thinking_end, output.thinking_tokens, output.looped) == ("budget", 50, True)
    assert 50 not in output.token_ids[50:53]
    assert model.engine.counts.accepted_drafts
