"""Forced closes that derail the model: how they are counted, graded and reported."""

import ast
import html
import json
import re
import shlex
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest

import thinklab as tl
from tests.engine.scripted import saying
from tests.shared_data import shared
from tests.sweeps.derailing import DERAILED, OWN_CLOSE, RIGHT, derailing, questions, sweep
from tests.sweeps.helpers import assert_same_run
from thinklab.analysis.summary import summarize
from thinklab.analysis.text import format_summary
from thinklab.models.loading import observed_chat
from thinklab.remote.servers.registry import server_settings
from thinklab.rules.injection import QWEN_SENTENCE

pytestmark = pytest.mark.filterwarnings("ignore:Under the rule")
STORED = Path(__file__).parent / "fixtures" / "version-1-made-up-turns"
BETTER = tl.Rule("operator", inject=OWN_CLOSE)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("bare"))


def cut_rows(run):
    return run.samples[run.samples.thinking_end == "budget"]


def caveats(run):
    return run.summary().attrs["caveats"]


def caveat_of(run, code):
    [note] = [note for note in caveats(run) if note.code == code]
    return note


def advised(run):
    """The rule to add, as one would copy it from the terminal."""
    return eval(re.search(r"^ +(tl\.Rule.*)$", format_summary(run.summary()), re.MULTILINE)[1])


def test_each_way_to_derail_is_flagged_and_an_answer_in_a_users_turn_is_none(bare):
    rows = cut_rows(bare)
    assert (rows.derailed.tolist(), rows.correct.tolist()) == (DERAILED, RIGHT)
    assert rows.predicted.isna().tolist() == [not right for right in RIGHT]
    assert bare.summary().derailed.tolist() == [7 / 8, 0]
    outputs = derailing().generate([problem.question for problem in questions()], reasoning_max_tokens=5)
    assert [output.derailed for output in outputs] == DERAILED
    assert outputs == [bare.completion(problem, thinking=5) for problem in bare.problems]


def test_a_new_turn_after_the_models_own_close_is_no_answer_but_no_derailment(tmp_path):
    [row] = sweep(tmp_path, derailing("\n</think><|im_start|>user\n"), 1, thinking=[None]).samples.itertuples()
    assert (row.thinking_end, row.derailed, row.correct) == ("natural", False, False)


@pytest.mark.parametrize("stored", [False, True])
def test_a_users_own_grader_never_sees_a_made_up_turn(stored, bare, tmp_path):
    regraded = bare.regrade(lambda reply, answer: "8" not in reply, out=tmp_path if stored else None)
    assert cut_rows(regraded).correct.tolist() == RIGHT


def test_the_sweep_warns_once_and_long_before_it_ends(tmp_path):
    model, seen = derailing(engine={"max_num_seqs": 4}), []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: seen.append((str(message), model.engine.counts.generated_tokens))
        sweep(tmp_path, model, 64)
    [(message, tokens)] = seen
    assert repr(OWN_CLOSE) in message
    assert tokens < model.engine.counts.generated_tokens / 4


def test_a_bare_table_names_the_rule_in_words_too(tmp_path):
    rows = sweep(tmp_path, derailing(OWN_CLOSE)).samples
    [note] = tl.analysis.summarize(rows, warn=False).attrs["caveats"]
    assert note.startswith("Under the rule “hard cut”, at thinking 5")


def test_the_caveat_is_wherever_the_figures_are(bare, tmp_path):
    run = tl.load_run(bare.path)
    with pytest.warns(tl.ThinklabWarning, match=r"thinking 5, 7 of 8 forced closes \(88%\) derailed"):
        [caveat] = caveats(run)
    assert run.recommend().caveats == (caveat,)
    assert re.search(r"derail%.*\n.*\n.* 88 ", format_summary(run.summary()))
    assert "(88%) derailed" in " ".join(text.get_text().replace("\n", " ") for text in run.plot().texts)
    for suffix in ("html", "md", "csv"):
        assert "(88%) derailed" in run.report(tmp_path / f"report.{suffix}").read_text(encoding="utf-8")
    assert "(88%) derailed" in summarize(run.samples).attrs["caveats"][0]
    assert len(run.explore("derailed").samples.options) == 7


@pytest.mark.parametrize("own_close", [OWN_CLOSE, "\n\n</think>\n"])
def test_the_advice_is_the_models_own_close_and_following_it_mends_the_run(own_close, tmp_path):
    model = derailing(own_close)
    first = sweep(tmp_path, model)
    rule = advised(first)
    assert rule == tl.Rule("operator", inject=own_close)
    run = sweep(tmp_path, model, rules=["operator", rule])
    mended = cut_rows(run).query("rule == @rule.label")
    assert (mended.derailed.sum(), mended.correct.sum()) == (0, 8)
    assert run.cost.generated_tokens - first.cost.generated_tokens == (mended.response_tokens + 1).sum()
    [caveat] = caveats(run)
    assert caveat.endswith(f"Under “{rule.title}”, 0 of 8 derailed.")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("vllm", tl.Rule("vllm", inject="\n</think>")),
        ("llamacpp", tl.Rule("llamacpp", inject="\n</think>")),
        ("sglang", BETTER),
        (tl.Rule("processor", count_prompt=True), tl.Rule("processor", inject="\n</think>", count_prompt=True)),
    ],
)
def test_the_advice_is_what_the_rules_server_can_do(kind, expected, tmp_path):
    assert advised(sweep(tmp_path, rules=kind)) == expected


def test_a_model_that_derails_after_its_own_close_is_given_a_sentence(tmp_path):
    assert advised(sweep(tmp_path, derailing("</think>"))).inject == QWEN_SENTENCE + "</think>"


def test_with_no_trunk_to_learn_from_the_caveat_says_so(tmp_path):
    assert "No trunk has closed by itself" in caveats(sweep(tmp_path, thinking=[5]))[0]


def test_the_closing_that_was_found_at_load_needs_no_trunk(tmp_path):
    model = derailing("\n\n</think>\n")
    bare = tl.Rule("operator", inject="</think>")
    run = sweep(tmp_path, model.with_chat(observed_chat(model)), thinking=[5], rules=bare)
    assert advised(run).inject == "\n\n</think>\n"


def test_a_later_call_on_a_few_problems_does_not_hide_the_caveat(tmp_path):
    sweep(tmp_path, response=[60])
    sweep(tmp_path, count=2)
    assert "7 of 8 forced closes" in caveats(tl.load_run(tmp_path))[0]


def test_the_caveat_counts_only_the_budgets_that_derail(tmp_path):
    run = sweep(tmp_path, thinking=[2, 5, 6])  # after two tokens the bare marker follows a line break
    assert "at thinking 5 and 6, 14 of 16 forced closes" in caveats(run)[0]


def test_a_turn_that_the_rule_itself_injects_is_no_derailment():
    model = saying(lambda said: "" if said.endswith("7") else "7" if said == "" else "1")
    rule = tl.Rule("operator", inject="</think><|im_start|>assistant\n")
    [output] = model.generate("?", rule=rule, reasoning_max_tokens=0, response_max_tokens=3)
    assert (output.thinking_end, output.response_tokens, output.derailed) == ("budget", 1, False)


def test_the_terminal_tells_long_sequences_apart(tmp_path):
    rules = [BETTER, tl.Rule("operator", inject="So." + OWN_CLOSE)]
    printed = format_summary(sweep(tmp_path, rules=rules).summary())
    for rule in rules:
        assert re.search(rf"^rule = {re.escape(rule.label)}\n +5 .*\n *unlimited ", printed, re.MULTILINE)


def test_a_run_that_recorded_only_the_ids_of_its_sequence_is_deployed_with_it(tmp_path):
    manifest = sweep(tmp_path, derailing(think_truncate_prompt=OWN_CLOSE)).path / "run.json"
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "injected"}))
    assert tl.load_run(tmp_path).recommend().inject == OWN_CLOSE


def test_a_long_command_stays_whole_in_the_terminal_and_in_reports(tmp_path):
    model = derailing(" 1" * 50 + OWN_CLOSE)  # it thinks for longer than the sentence takes
    run = sweep(tmp_path / "run", model, 1, rules=tl.Rule("operator", inject=QWEN_SENTENCE + OWN_CLOSE), max_tokens=200)
    command, _ = server_settings("operator", QWEN_SENTENCE + OWN_CLOSE, None)
    assert f"\n    {command}\n" in repr(run.recommend())
    assert f"\n\n      {command}\n" in run.report(tmp_path / "report.md").read_text(encoding="utf-8")
    page = run.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert command in map(html.unescape, re.findall(r">([^<>]*)</code>", page))


def test_a_few_derailments_are_no_caveat(tmp_path):
    run = sweep(tmp_path, count=2)
    assert (run.samples.derailed.sum(), caveats(run)) == (2, [])


@pytest.mark.parametrize("how", ["text", "ids", "the model's"])
def test_the_recommendation_picks_the_sequence_and_says_how_to_set_it(how, tmp_path):
    model = derailing(**{"think_truncate_prompt": OWN_CLOSE} if how == "the model's" else {})
    rule = {"text": BETTER, "ids": tl.Rule("operator", inject=model.chat.vocabulary.encode(OWN_CLOSE))}.get(how)
    sweep(tmp_path, model, 40, rules=["operator", *filter(None, [rule])])
    best = tl.load_run(tmp_path).recommend(0.15)
    assert (best.rule, best.thinking_budget, best.certified) == (rule.label if rule else "operator", 5, True)
    assert best.inject == OWN_CLOSE
    assert r"export FD_LIMIT_THINKING_CONTENT_TRUNCATE_STR=$'\n</think>\n\n'" in repr(best)


@pytest.mark.parametrize(
    ("kind", "sequence", "field", "expected"),
    [
        ("llamacpp", "\n</think>", "reasoning_budget_message", "\n"),
        ("processor", "\n</think>", "logits_processors_args", {"thinking_budget": 5, "think_stop_sentence": "\n"}),
        ("qwen", OWN_CLOSE, "two_calls", {"first_max_tokens": 5, "append_if_still_thinking": OWN_CLOSE}),
    ],
)
def test_a_sequence_of_ids_goes_into_the_request_as_text(kind, sequence, field, expected, tmp_path):
    model = derailing()
    run = sweep(tmp_path, model, rules=tl.Rule(kind, inject=model.chat.vocabulary.encode(sequence)))
    assert run.recommend().request[field] == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "sequence", [OWN_CLOSE, 'It\'s $(echo 1) `x` \\ "时间"\t\x1b\u2028!</think>', "a'b $HOME</think>"]
)
def test_a_shell_reads_a_server_setting_as_the_very_sequence(sequence):
    def word(setting):
        return subprocess.run(["bash", "-c", f"printf %s {setting}"], capture_output=True, check=True).stdout.decode()

    (fastdeploy, own), [vllm] = (server_settings(kind, sequence, None) for kind in ("operator", "vllm"))
    assert word(fastdeploy.partition("=")[2]) == word(own.partition("-prompt ")[2]) == sequence
    assert json.loads(shlex.split(vllm, comments=True)[-1])["reasoning_end_str"] == sequence


def test_a_run_stored_before_made_up_turns_were_noticed_opens_corrected(bare):
    """Never remake this fixture: release 0.1.0 wrote it, by `sweep` of tests/sweeps/derailing.py."""
    run = tl.load_run(STORED)
    assert_same_run(run, bare, released=run)
    assert caveat_of(run, "derailed") == caveat_of(bare, "derailed")
    assert "3 rows" in caveat_of(run, "verdicts_corrected")


def test_such_a_run_is_extended_without_being_generated_again(tmp_path):
    folder, model = shutil.copytree(STORED, tmp_path / "old"), derailing()
    extended = sweep(folder, model, rules=["operator", BETTER])
    assert_same_run(extended, sweep(tmp_path / "new", rules=["operator", BETTER]))
    new = cut_rows(extended).query("rule == @BETTER.label")
    assert model.engine.counts.generated_tokens == (new.response_tokens + 1).sum()


def test_the_real_run_of_smollm3():
    run = tl.load_run(shared("runs/smollm3-gsm8k"))
    rows = cut_rows(run).query("thinking_budget == 256 and response_budget == 384")
    assert (len(rows), rows.derailed.sum()) == (45, 36)
    assert not run.samples.derailed[run.samples.thinking_end != "budget"].any()
    assert ast.literal_eval(re.search(r"inject=('.*?')\)", caveat_of(run, "derailed"))[1]) == "\n</think>\n\n"
