"""The softer endings against their definitions, and what they cost in a sweep."""

import functools
import json
import math
import zlib

import numpy as np
import pytest

import thinklab as tl
from tests.engine.scripted import END, EOS, OPENING, THINK, saying, scripted
from tests.sweeps.helpers import assert_same_run, completions, interrupt, problems
from thinklab.errors import InputError
from thinklab.rules.base import as_rule
from thinklab.rules.request import Request

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
HINT, LONGEST = " Time is up.", 60
RAMP = tl.Bias({"</think>": 9, "1": -2}, start=0.3, ramp=True)
BAN = tl.Bias({"has": -math.inf})
CASES = {  # each with the arguments of `by_definition`
    "grace": (tl.Rule("operator", grace=5), {"grace": 5}),
    "hint": (tl.Hint(HINT, at=0.7), {"hint_at": 7}),
    "hint at once": (tl.Hint(HINT, at=0), {"hint_at": 0}),
    "hint at the budget": (tl.Hint(HINT, at=1), {"hint_at": 10}),
    "ban": (BAN, {"biases": {"has": -math.inf, " has": -math.inf}}),
    "late bias": (tl.Bias({"2": 3}, start=0.5), {"biases": {"2": 3, " 2": 3}, "start": 5}),
    "ramp": (RAMP, {"biases": {"</think>": 9, "1": -2, " 1": -2}, "start": 3, "ramp": True}),
}


def rambling(chat):
    """Logits that depend on the last few tokens, so that drafts are often right, and a little on the whole history."""
    words = chat.vocabulary.encode(" has 1 2\n")

    @functools.cache
    def scores(history):
        last, whole = (np.random.default_rng(zlib.crc32(np.array(part).tobytes())) for part in (history[-1:], history))
        logits = np.full(chat.vocabulary_size, -50.0, np.float32)
        logits[words] = last.standard_normal(len(words)) + whole.standard_normal(len(words))
        logits[EOS if END in history else END] = 1.5 * whole.standard_normal() - 1
        logits[THINK] = -50 if THINK in history else 50
        return logits

    return lambda history: scores(tuple(history))


def by_definition(model, question, budget, grace=0, hint_at=None, biases=None, start=0, ramp=False):
    """The greedy output, one token at a time. Shares are in tenths."""
    vocabulary, scores = model.chat.vocabulary, rambling(model.chat)
    prompt = model.chat.prompt(question, Request()).ids
    ids = {token: bias for text, bias in (biases or {}).items() if len(token := tuple(vocabulary.encode(text))) == 1}
    output, own, last = [], 0, ""
    while END not in output:
        if budget is not None and hint_at is not None and own >= hint_at * budget // 10 and THINK in prompt + output:
            output, hint_at = output + vocabulary.encode(HINT), None
        logits, first = scores(prompt + output).copy(), start * (budget or 0) // 10
        if own >= first and (budget is not None or not (start or ramp)):
            for token, bias in ids.items():
                logits[token] += bias * min((own - first) / (budget - first), 1) if ramp and budget > first else bias
        token = int(logits.argmax())
        is_due = budget is not None and own >= budget and (own == budget + grace or "\n" in last)
        output += model.chat.markers.inject if is_due and token != END else [token]
        own, last = own + 1, vocabulary.decode([token])
        if len(output) >= LONGEST:
            break
    while len(output) < LONGEST and output[-1] != EOS:
        output.append(int(scores(prompt + output).argmax()))
    return output[:LONGEST]


@pytest.mark.parametrize("template", [None, OPENING], ids=["the model opens", "the template opens"])
def test_cells_and_requests_in_bursts_with_drafts_follow_the_definitions(template, tmp_path):
    model = scripted(rambling, burst=4, engine={"speculative_tokens": 3}, chat_template=template)
    data, fields = problems(4), {"temperature": 0, "max_tokens": LONGEST}
    rules = ["operator", *(rule for rule, _ in CASES.values())]
    run = tl.sweep(model, data, thinking=[0, 7, 20, None], rules=rules, out=tmp_path, progress=False, **fields)
    questions, plain = [problem.question for problem in data], {}
    for name, (rule, definition) in {"plain": ("operator", {}), **CASES}.items():
        changed = False
        for budget in (0, 7, 20, None):
            expected = [by_definition(model, question, budget, **definition) for question in questions]
            direct = model.generate(questions, rule=rule, reasoning_max_tokens=budget, **fields)
            assert [output.token_ids for output in direct] == expected, (name, budget)
            assert [run.completion(problem.id, thinking=budget, rule=rule) for problem in data] == direct
            changed |= plain.setdefault(budget, expected) != expected
        assert changed == (name != "plain")
    assert model.acceptance_rate > 0.1
    hinted = run.samples[(run.samples.rule == CASES["hint"][0].label) & (run.samples.thinking_end == "budget")]
    assert set(hinted.thinking_tokens - hinted.thinking_budget) == {0}


def endless(turn):
    """Counts on in its thinking, and answers at once."""
    return "" if "</think>" in turn else " has" if turn else "<think>"


@pytest.mark.parametrize(
    ("rule", "own_tokens"),
    [
        (tl.Hint(HINT, at=0.7), (90 - 63) + (200 - 140)),  # in floating point, 0.7 * 90 is below 63
        (tl.Bias({"1": 1}, start=0.7, ramp=True), (90 - 63) + (200 - 140)),
        (tl.Bias({"1": 1}), 200),  # one trunk for both budgets
        (tl.Rule("operator", grace=5), 5),
    ],
    ids=["hint", "ramp", "bias from the start", "grace"],
)
def test_an_ending_that_is_added_to_a_run_costs_only_its_own_tokens(rule, own_tokens, tmp_path):
    model, options = saying(endless), {"thinking": [90, 200], "out": tmp_path, "progress": False}
    tl.sweep(model, problems(1), **options)
    for expected in (own_tokens, 0):
        before = model.engine.counts.generated_tokens
        tl.sweep(model, problems(1), rules=["operator", rule], **options)
        assert expected <= model.engine.counts.generated_tokens - before <= expected + 4 * bool(expected)


def test_biases_at_one_place_stay_apart_through_an_interrupt_and_later_calls(tmp_path):
    rules = [tl.Bias({"2": 3}, start=0.25), tl.Bias({"2": -3}, start=0.25), BAN, RAMP]
    options = {"temperature": 0.8, "max_tokens": 40, "progress": False}
    sweep = functools.partial(tl.sweep, data=problems(3), **options)
    whole = sweep(scripted(rambling), rules=rules, thinking=[8, 11, 24], out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        sweep(interrupt(scripted(rambling), 12), rules=rules[1:], thinking=[8], out=tmp_path / "parts")
    sweep(scripted(rambling), rules=rules[::-2], thinking=[8, 11], out=tmp_path / "parts")
    assert_same_run(sweep(scripted(rambling), rules=rules, thinking=[8, 11, 24], out=tmp_path / "parts"), whole)


def test_a_bias_ends_at_a_marker_that_began_before_it(tmp_path):
    model = saying("<r>1 2</r>1 2", think_start="<r>", think_end="</r>", burst=4)
    length = len(model.chat.vocabulary.encode("<r>1 2</r>"))
    rule = tl.Bias({">": 200}, start=0.5)  # it would fill the response
    run = tl.sweep(model, problems(1), rules=rule, thinking=2 * (length - 1), out=tmp_path, progress=False)
    assert [(output.thinking, output.reply) for output in completions(run)] == [("1 2", "1 2")]


@pytest.mark.parametrize("burst", [1, 4])
def test_a_hint_does_not_split_a_closing_marker(burst, tmp_path):
    def script(turn):
        return "</r>"[len(turn.partition("!")[2]) :] if "!" in turn else "<r>1<2</r>"[len(turn) :]

    model, rule = saying(script, think_start="<r>", think_end="</r>", burst=burst), tl.Hint("!", at=0.5)
    budgets = [2 * place for place in range(4, 11)]  # each character is a token
    run = tl.sweep(model, problems(1), rules=rule, thinking=budgets, out=tmp_path, progress=False)
    assert [output.thinking for output in completions(run)] == ["1!", "1<2!", "1<2!", *["1<2"] * 4]
    assert completions(run) == [model.generate("Q", rule=rule, reasoning_max_tokens=each)[0] for each in budgets]


def test_a_close_that_a_bias_brings_about_can_derail(tmp_path):
    model = saying(lambda turn: "2</think>"[len(turn.split("</think>", 1)[1]) :] if "</" in turn else endless(turn))
    rule = tl.Bias({END: 90}, start=0.5, ramp=True)
    run = tl.sweep(model, problems(1), rules=rule, thinking=20, out=tmp_path, progress=False)
    assert run.samples[["thinking_end", "derailed"]].to_numpy().tolist() == [["natural", True]]
    assert completions(run)[0].derailed
    [by_itself] = saying("<think>1</think>2</think>").generate("Q", rule=rule, reasoning_max_tokens=20)
    assert (by_itself.leaked, by_itself.derailed) == (True, False)


def test_scores_are_the_models_own_under_a_bias():
    [output] = saying("<think>1</think>2").generate("Q", rule=tl.Bias({END: 60}), logprobs=True)
    assert (output.token_ids[0], round(output.logprobs[0])) == (END, -50)


LOOPS = {
    "the same words": lambda _count: " Wait, Ann has 12 apples.",
    "counting upwards": lambda count: f" Try {count}, then {count * count}.",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_loop_exit_cuts_a_loop_and_generates_little_of_it(loop, tmp_path):
    thinking = "<think>Ann has 3 apples." + "".join(map(LOOPS[loop], range(5, 200)))

    def script(turn):
        return "" if "</think>" in turn else thinking[len(turn) : len(turn) + 20]

    model, rule = saying(script, burst=8, context=1000), tl.EarlyExit("loop", every=32)
    run = tl.sweep(model, problems(1), rules=rule, thinking=[40, None], out=tmp_path, progress=False)
    capped, cut = completions(run)
    assert (capped.thinking_tokens, capped.looped) == (40, False)
    assert (cut.thinking_end, cut.looped, cut.probe_tokens, cut.thinking_tokens % 32) == ("budget", True, 0, 0)
    assert not model.generate("Q", reasoning_max_tokens=cut.thinking_tokens - 32)[0].looped
    assert model.generate("Q", rule=rule) == model.generate("Q", reasoning_max_tokens=cut.thinking_tokens) == [cut]
    assert run.cost.generated_tokens < cut.thinking_tokens + 30
    assert run.probes().empty


SEEN = []


def unsure(probes, setting):
    SEEN.append(probes[-1])
    return probes[-1].entropies is not None and np.mean(probes[-1].entropies[-3:]) > setting


@pytest.mark.parametrize("probe_tokens", [0, 2])
def test_a_function_reads_the_scores_of_stored_and_of_new_thinking(probe_tokens, tmp_path):
    model, data = scripted(rambling, burst=3), problems(4)
    fields = {"temperature": 0, "max_tokens": LONGEST, "logprobs": True}
    rule = tl.EarlyExit(unsure, [1.2, 99], every=3, probe_tokens=probe_tokens)
    tl.sweep(model, data, thinking=4, out=tmp_path, progress=False, **fields)
    SEEN.clear()
    run = tl.sweep(model, data, rules=["operator", rule], thinking=None, out=tmp_path, progress=False, **fields)
    trunks = [run.completion(problem.id, thinking=None, rule="operator") for problem in data]
    read = [(probe.token_ids, probe.logprobs, probe.entropies) for probe in SEEN]
    starts = [(t.token_ids[:n], t.logprobs[:n], t.entropies[:n]) for t in trunks for n in range(3, LONGEST, 3)]
    assert all(each in starts for each in read)
    assert max(probe.position for probe in SEEN) > 6
    cells = [run.completion(problem.id, thinking=None, rule=rule, setting=1.2) for problem in data]
    assert "budget" in {cell.thinking_end for cell in cells}
    assert cells == model.generate([problem.question for problem in data], rule=rule.with_setting("1.2"), **fields)
    assert bool(run.samples.probe_tokens.any()) == bool(probe_tokens)

    model.generate("Q", rule=rule.with_setting("1.2"), max_tokens=9, temperature=0)
    assert (SEEN[-1].logprobs, SEEN[-1].entropies) == (None, None)


def test_a_list_of_waits_is_one_curve_that_a_later_call_extends(tmp_path):
    model = saying(
        lambda turn: "" if "</think>" in turn else "</think>" if turn[-1:] == "1" else "1" if turn else "<think>"
    )
    for waits in ([2, 0], [1, 3]):
        tl.sweep(model, problems(2), rules=tl.Rule("wait", waits=waits), thinking=None, out=tmp_path, progress=False)
    run = tl.load_run(tmp_path)
    assert run.summary()[["rule", "setting"]].to_numpy().tolist() == [["waits", str(count)] for count in range(4)]
    assert [output.thinking for output in completions(run)[:4]] == ["1" + "Wait1" * count for count in range(4)]
    assert len(run.efficiency()) == 1
    assert {"1 wait", "3 waits"} <= {text.get_text() for text in run.plot().texts}  # a bare number reads as a budget
    with pytest.raises(InputError, match="one number of waits"):
        model.generate("Q", rule=run.rules["waits"])


TITLES = {
    "hard cut with a grace of 64 tokens": tl.Rule("operator", grace=64),
    "hint “Time is up.” at 80% of the budget": tl.Hint("\nTime is up.\n"),
    "ban on “has”": BAN,
    r"ban on “\n\n”": tl.Bias({"\n\n": np.float32("-inf")}),
    "ramp to +12 on “</think>” from 70% of the budget": tl.Bias({"</think>": 12}, start=0.7, ramp=True),
    "bias on token 5 and “5” with the bare marker": tl.Bias({5: 1, "5": -math.inf}, inject="</think>"),
    "loop exit": tl.EarlyExit("loop"),
    "budget forcing": tl.Rule("wait", waits=[1, 2]),
}


@pytest.mark.parametrize("title", TITLES)
def test_each_is_strict_json_and_has_a_name_in_words(title):
    rule = TITLES[title]
    stored = as_rule(json.loads(json.dumps(rule.to_json(), allow_nan=False)))
    assert stored == rule == eval(f"tl.{rule!r}")
    assert stored.title == title


def test_a_report_says_what_each_does_whatever_its_label(tmp_path):
    hint = "Time is nearly up, so I will finish this step"
    rules = [tl.Hint(hint, label="A"), RAMP.changed(label="B"), tl.Rule("operator", grace=77, label="C")]
    run = tl.sweep(saying("<think>1</think>2"), problems(1), rules=rules, thinking=8, out=tmp_path, progress=False)
    terms = run.report(tmp_path / "report.md").read_text().partition("Terms")[2]
    assert all(words in terms for words in (f"80% of the budget, “{hint}”", "from 30% of", "up to 77 tokens"))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tl.Rule("vllm", grace=3), "no option grace"),
        (lambda: tl.Rule("operator", grace=-1), "at least"),
        (lambda: tl.Rule("wait", waits=[1, 1]), "repeated"),
        (lambda: tl.Hint(""), "not empty"),
        (lambda: tl.Hint("Stop", at=80), "from 0 to 1"),
        (lambda: tl.Hint("Stop.</think>"), "closing marker"),
        (lambda: tl.Bias({}), "at least one"),
        (lambda: tl.Bias(["Wait"]), "must map"),
        (lambda: tl.Bias({"1": math.inf}), "finite"),
        (lambda: tl.Bias({"1": math.nan}), "finite"),
        (lambda: tl.Bias({"1": -math.inf}, ramp=True), "cannot grow"),
        (lambda: tl.Bias({"Nevertheless": -1}, start=0.5), "no single token"),
        (lambda: tl.Bias({10**6: 1}), "at most"),
        (lambda: tl.Bias({"has": 1, " has": 2}), "two biases"),
        (lambda: tl.EarlyExit("loop", [3]), "no settings"),
        (lambda: tl.EarlyExit("loop", probe="So"), "no probes"),
        (lambda: tl.EarlyExit("agreement", 2, probe_tokens=0), "at least 1"),
    ],
)
def test_what_cannot_work_is_refused_before_any_token(make, cause, tmp_path):
    model = saying("<think>1</think>2")
    with pytest.raises(InputError, match=cause):
        tl.sweep(model, problems(1), rules=make(), thinking=[4, None], out=tmp_path, progress=False)
    assert not model.engine.backend.steps
