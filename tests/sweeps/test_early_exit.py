"""Early exits: against transformers and the operator rule, in sweeps and in single requests."""

import json
import math
import re

import pandas as pd
import pytest
import torch

import thinklab as tl
from tests.engine import reference as ref
from tests.engine.scripted import saying, scripted
from tests.sweeps.helpers import assert_same_run, completions, interrupted, problems, sweep
from tests.sweeps.test_cells_equal_requests import MARKERS, remembering
from thinklab.cli import flags
from thinklab.errors import InputError
from thinklab.grading.probes import Question
from thinklab.rules.request import Request
from thinklab.shipped import DEMO_MODEL

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
EVERY = 16
CONFIDENT, AGREEING = tl.EarlyExit("confidence", [0.5, 0.99], EVERY), tl.EarlyExit("agreement", [2, 3], EVERY)


@pytest.fixture(scope="module")
def run(demo, demo_data, tmp_path_factory):
    grid = {"thinking": [48, None], "response": [6, None], "rules": ["operator", CONFIDENT, AGREEING]}
    return tl.sweep(demo, demo_data[:5], **grid, out=tmp_path_factory.mktemp("run"), progress=False)


def test_probes_are_what_transformers_answers(run, demo):
    reference, vocabulary = ref.load_reference(DEMO_MODEL), demo.chat.vocabulary
    opening = list(vocabulary.encode_fragment("\n</think>\n\nThe answer is \\boxed{"))
    for problem in list(run.problems.values())[:3]:
        trunk, probes = run.completion(problem.id), run.probes(problem.id)
        assert probes.position.tolist() == list(range(EVERY, trunk.thinking_tokens + 1, EVERY))
        for probe in probes.itertuples():
            ids = demo.chat.prompt(problem.question, Request()).ids + trunk.token_ids[: probe.position] + opening
            tokens, logprobs = [], []
            while "}" not in vocabulary.decode(tokens):
                best = torch.tensor(ref.reference_logits(reference, ids + tokens)[-1]).log_softmax(0).max(0)
                tokens, logprobs = [*tokens, int(best.indices)], [*logprobs, float(best.values)]
            assert (probe.answer, probe.tokens) == (vocabulary.decode(tokens).partition("}")[0], len(tokens))
            assert probe.confidence == pytest.approx(math.exp(sum(logprobs) / len(tokens)), abs=1e-3)


def test_a_cell_is_the_operator_at_the_first_probe_where_the_signal_holds(run, demo):
    rows, exits = run.samples[run.samples.setting.notna() & run.samples.response_budget.isna()], {}
    for row in rows.itertuples():
        budget = None if pd.isna(row.thinking_budget) else row.thinking_budget
        probes = run.probes(row.problem_id).query(f"position < {budget or 10**6}")
        if row.rule == CONFIDENT.label:
            holds = probes.confidence >= float(row.setting)
        else:
            holds = sum(probes.answer == probes.answer.shift(n) for n in range(int(row.setting))) == int(row.setting)
        at = int(probes.position[holds].min()) if holds.any() else budget
        output = run.completion(row.problem_id, 0, budget, None, row.rule, row.setting)
        exits.setdefault(at, []).append((run.problems[row.problem_id].question, row.seed, output))
        assert row.probe_tokens == probes.tokens[probes.position <= (at or 10**6)].sum()
    for at, cells in exits.items():
        asked = dict.fromkeys((question, seed) for question, seed, _ in cells)
        questions, seeds = zip(*asked, strict=True)
        direct = dict(zip(asked, demo.generate(questions, reasoning_max_tokens=at, seed=seeds), strict=True))
        for question, seed, output in cells:
            expected = direct[question, seed]
            assert (output.token_ids, output.thinking_end) == (expected.token_ids, expected.thinking_end)
    assert len(exits) > 5
    assert not run.samples.query("rule == 'operator'").probe_tokens.any()
    assert run.cost.per_cell_tokens == run.samples.total_tokens.sum() + run.samples.probe_tokens.sum()


@pytest.mark.parametrize("options", [{"speculative_tokens": 3}, {"backend": "transformers"}], ids=str)
def test_requests_and_sweeps_on_other_engines_give_the_same_cells(options, run, demo_data, tmp_path):
    model, rule = tl.load_model("demo", device="cpu", **options), tl.EarlyExit("confidence", 0.99, EVERY)
    rows = run.samples[(run.samples.setting == "0.99") & run.samples.thinking_budget.isna()].drop_duplicates("seed")
    expected = [run.completion(name, rule=rule.label, setting=0.99) for name in rows.problem_id]
    assert model.generate([p.question for p in demo_data[:5]], rule=rule.to_json(), seed=rows.seed) == expected
    again = tl.sweep(model, demo_data[:5], thinking=None, rules=rule, out=tmp_path, progress=False)
    assert completions(again) == expected


@pytest.mark.slow
def test_the_server_and_its_client_stop_as_the_sweep_does(run, demo, demo_data, tmp_path):
    openai = pytest.importorskip("openai")
    from thinklab.server import running

    rule, problem = tl.EarlyExit("agreement", 2, EVERY), demo_data[1]
    expected = run.completion(problem.id, rule=rule.label, setting=2)
    seed = int(run.samples.query(f"problem_id == '{problem.id}'").seed.iloc[0])
    with running(demo) as url:
        request = {"messages": [{"role": "user", "content": problem.question}], "model": "demo", "seed": seed}
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        extra = {"rule": rule.to_json(), "return_token_ids": True}
        chunks = list(client.chat.completions.create(**request, stream=True, extra_body=extra))
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected.token_ids
        assert chunks[-1].choices[0].thinklab["probe_tokens"] == expected.probe_tokens > 0
        with pytest.raises(openai.BadRequestError, match="signal must be"):
            client.chat.completions.create(**request, extra_body={"rule": rule.to_json() | {"signal": "os:getcwd"}})

        server = tl.connect(url, tokenizer="demo")
        assert server.generate(problem.question, rule=rule, seed=seed) == [expected]
        assert completions(
            tl.sweep(server, [problem], thinking=None, rules=rule, prompt="{question}", out=tmp_path)
        ) == [expected]


def restless(probes, setting):
    last = probes[-1]
    return (len(last.thinking) + len(last.text) + int(last.confidence * 1000)) % setting == 0


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("engine", [{"kv_cache_tokens": 320}, {"speculative_tokens": 2}], ids=str)
def test_cells_equal_direct_requests_in_every_format(markers, engine, tmp_path):
    def model(**options):
        return scripted(remembering, context=160, **MARKERS[markers], **options)

    rules = [tl.EarlyExit(restless, [2, 5], 2, probe_tokens=3), tl.EarlyExit(restless, 3, 3, " so", 20, "own")]
    grid = {"rules": rules, "thinking": [0, 7, None], "max_tokens": 26, "temperature": 0.9, "presence_penalty": 1}
    forked = sweep(tmp_path / "forks", model(burst=3, engine={"kv_cache_tokens": 320}), problems(5), **grid, samples=1)
    direct = sweep(tmp_path / "direct", model(burst=5, engine=engine), problems(5), **grid, samples=1, direct=True)
    assert completions(forked) == completions(direct)
    assert forked.samples.probe_tokens.nunique() > 2


THINKING = "<think>" + " has" * 30 + "</think>\\boxed{7}"


def steady(**options):
    """It thinks for 31 tokens. Asked before the 12th it answers 1, and after that 7."""

    def script(turn):
        thinking, closed, response = turn.partition("</think>")
        if not closed:
            return THINKING.removeprefix(turn)
        answer = "1" if thinking.count("has") < 11 else "7"
        opening = next(
            (text for text in ("\n\nThe answer is \\boxed{", "\n\nAnswer:") if response.startswith(text)), ""
        )
        whole = f"{opening} B" if "Answer" in opening else (opening or "\\boxed{") + answer + "} and so on"
        return whole.removeprefix(response)

    return saying(script, **options)


def test_another_setting_or_function_generates_only_its_responses(tmp_path):
    model, seen = steady(), []
    grid = {"thinking": None, "response": None, "samples": 1, "max_tokens": 80}

    def generated(*rules):
        before = model.engine.counts.generated_tokens
        run = sweep(tmp_path, model, problems(1, "7"), rules=rules, **grid)
        return run.samples, model.engine.counts.generated_tokens - before

    def spy(probes, setting):
        seen.append(probes)
        return probes[-1].answer == setting

    rows, _ = generated(tl.EarlyExit("agreement", 2, 4))
    assert (rows.thinking_tokens.item(), rows.correct.item()) == (8, False)
    rows, tokens = generated(tl.EarlyExit("agreement", 3, 4))
    assert (rows.thinking_tokens.item(), rows.correct.item(), tokens) == (20, True, rows.response_tokens.item() + 1)
    rows, tokens = generated(tl.EarlyExit(spy, "7", 4))
    assert (rows.thinking_tokens.item(), tokens) == (12, rows.response_tokens.item() + 1)
    assert [(p.position, p.answer, p.thinking) for p in seen[-1][1:]] == [
        (8, "1", "has" + " has" * 6),
        (12, "7", "has" + " has" * 10),
    ]
    assert generated(tl.EarlyExit(spy, "7", 4), tl.EarlyExit("agreement", [2, 3], 4))[1] == 0
    assert generated(tl.EarlyExit("agreement", 2, 8, label="sparse"))[0].thinking_tokens.item() == 24
    assert tl.load_run(tmp_path).probes().position.tolist() == list(range(4, 32, 4))

    with pytest.raises(InputError, match=r"another function under the label 'spy exit\(every=4\)' \(its code"):
        generated(tl.EarlyExit(lambda probes, setting: True, "7", 4, label="spy exit(every=4)"))
    with pytest.raises(InputError, match="does not store the function"):
        generated(tl.load_run(tmp_path).rules["spy exit(every=4)"])


def test_a_probe_stops_at_its_answer_and_never_sees_the_gold(tmp_path):
    grid = {
        "rules": tl.EarlyExit("agreement", 9, 4),
        "thinking": None,
        "response": None,
        "samples": 1,
        "max_tokens": 80,
    }
    one, other = (sweep(tmp_path / gold, steady(), problems(1, gold), **grid) for gold in ("7.0", "x^2"))
    assert one.probes().equals(other.probes())
    assert set(one.probes().text) == {"1}", "7}"}
    assert one.cost.generated_tokens == one.samples.total_tokens.item() + one.probes().tokens.sum()
    assert sweep(tmp_path / "dry", steady(), problems(1), **grid, dry_run=True).max_generated_tokens >= 80 + 19 * 16


def test_a_probe_asks_for_the_kind_of_the_problem_or_of_the_prompt(tmp_path):
    model, rule = steady(), tl.EarlyExit("agreement", 3, 4)
    data = tl.Dataset([tl.Problem("p", "Which?\nA. x\nB. y", "B", "choice")])
    run = tl.sweep(model, data, thinking=None, rules=rule, out=tmp_path, progress=False)
    assert set(run.probes().answer) == {"B"}
    prompt = "Which?\nPlease reason step by step, and end with 'Answer: X', where X is the letter of your choice."
    assert [output.thinking_tokens for output in model.generate([prompt, "Which?"], rule=rule)] == [12, 20]
    assert model.generate("Which?", rule=rule.changed(answer_kind="choice"))[0].thinking_tokens == 12


def test_no_probe_runs_past_the_context(tmp_path):
    model, rule = steady(context=52), tl.EarlyExit("agreement", 9, 4)
    run = sweep(tmp_path, model, problems(1), rules=rule, thinking=None, response=None, samples=1, max_tokens=80)
    assert 0 < len(run.probes()) < 7
    assert model.generate("Question 0", rule=rule) == completions(run)


def test_an_interrupted_sweep_keeps_its_probes(tmp_path):
    grid = {"rules": tl.EarlyExit("agreement", [2, 3], 4), "thinking": [16, None], "max_tokens": 80}
    whole, rest = steady(), steady()
    expected = sweep(tmp_path / "whole", whole, **grid)
    interrupted(tmp_path / "broken", first := steady(), 25, **grid)
    resumed = sweep(tmp_path / "broken", rest, **grid)
    assert_same_run(resumed, expected)
    assert resumed.probes().equals(expected.probes())
    counts = [model.engine.counts.generated_tokens for model in (whole, first, rest)]
    assert counts[1] + counts[2] <= counts[0] + 12  # of a probe under way in each sample


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("agrement", 2), "signal must be"),
        (("agreement", 0.9), "number of probes"),
        (("confidence", [90]), "from 0 to 1"),
        (("confidence", []), "settings must list at least one"),
        (("agreement", [2, 2.0]), "repeated"),
        (("agreement", 2, 0), "every"),
        (("agreement", 2, 8, ""), "probe"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        tl.EarlyExit(*arguments)


def test_what_a_request_cannot_do_is_refused():
    for rule, message in [
        (AGREEING, "one request has one setting"),
        (tl.EarlyExit("agreement", 2, probe="<|im_end|>"), "EOS"),
        (tl.EarlyExit("agreement", 2, answer_kind="maths"), "Unknown kind"),
        (tl.EarlyExit(lambda probes, setting: probes[9], 2, 4), r"raised IndexError.*position=4"),
    ]:
        with pytest.raises(InputError, match=message):
            steady().generate("Q", rule=rule)


def test_the_command_line_takes_a_function(tmp_path):
    (tmp_path / "own_signal.py").write_text("def early(probes, setting):\n    return len(probes) == setting\n")
    given = {"kind": "early_exit", "signal": f"{tmp_path}/own_signal.py:early", "settings": [1, 2], "every": 4}
    run = sweep(tmp_path / "run", steady(), problems(1), rules=flags.rules(json.dumps([given])), max_tokens=80)
    assert run.samples.thinking_tokens.max() == 8
    assert not re.search("own_signal", (run.path / "run.json").read_text())


@pytest.mark.parametrize(("text", "answer"), [(" 3.", None), (" St.", None), (" 3.14\n", "3.14")])
def test_a_full_stop_does_not_end_a_probes_answer(demo, text, answer):
    format_ = demo.chat.markers.format
    question = Question.of(AGREEING.with_setting("2").probing, format_, "exact")
    assert question.answer(format_, text, ended=False, full=False) == answer
