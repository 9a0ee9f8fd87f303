"""`Effort` and `Prompted` in a sweep: each value has its own trunk, and each cell equals a request written by hand."""

import json
import warnings

import pandas as pd
import pytest
from matplotlib.figure import Figure

import thinklab as tl
from tests.sweeps import helpers
from tests.sweeps.dials import ASKED, EFFORT, RULES, SYSTEM, TEMPLATE, TOLD, TURNS, completion, dialled
from tests.sweeps.helpers import assert_same_run, interrupt, problems, warns
from thinklab.analysis import summarize
from thinklab.cli import main
from thinklab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
OPTIONS = {"rules": RULES, "thinking": [0, 4, None], "samples": 1, "temperature": 1.0}


def sweep(out, model=None, data=None, **options):
    return helpers.sweep(out, model or dialled(), data or problems(3), **OPTIONS | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("dials"))


def generated_by(model, call):
    before = model.engine.counts.generated_tokens
    return call(), model.engine.counts.generated_tokens - before


def by_hand(row, question, before=()):
    """The messages and fields of a cell, with no help from its rule."""
    budget = None if pd.isna(row.thinking_budget) else int(row.thinking_budget)
    messages, arguments = [*before, {"role": "user", "content": question}], {}
    if row.rule == "effort":
        arguments = {"reasoning_effort": row.setting}
    elif budget is not None and row.rule == "told":
        arguments = {"thinking_budget": budget}
    elif budget is not None and row.rule == "asked":
        messages[-1]["content"] += f"\nThink for at most {budget} tokens."
    elif budget is not None:
        others = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": f"You have {budget} tokens."}, *others]
    return messages, {"chat_template_kwargs": arguments, "response_max_tokens": row.response_budget}


def dial_rows(run):
    return run.samples[~run.samples["rule"].isin(["operator", "off"])].itertuples()


def test_each_cell_is_the_request_written_by_hand_and_the_one_with_its_rule(run):
    model, outputs = dialled(), set()
    for row in dial_rows(run):
        question, shared = run.problems[row.problem_id].question, {"max_tokens": 20, "temperature": 1, "seed": row.seed}
        messages, fields = by_hand(row, question)
        budgets = {"reasoning_max_tokens": row.thinking_budget, "response_max_tokens": row.response_budget}
        rule = run.rules[row.rule].with_setting(row.setting)
        assert [completion(run, row)] == model.generate([messages], **fields, **shared)
        assert [completion(run, row)] == model.generate([question], rule=rule, **budgets, **shared)
        assert row.thinking_end != "budget"
        outputs.add(tuple(completion(run, row).token_ids))
    assert len(outputs) > 3 * 8  # so the prompts do change the outputs
    assert "response_budget" in {row.finish_reason for row in dial_rows(run)}
    assert any(
        row.thinking_tokens > 4 for row in dial_rows(run) if row.rule == "asked" and row.thinking_budget is not pd.NA
    )


def test_the_table_has_a_setting_only_for_levels(run):
    cells = run.samples[["rule", "thinking_budget", "setting"]].drop_duplicates()
    assert cells.loc[cells.rule == "effort", "setting"].tolist() == ["low", "medium", "high"]
    assert cells.loc[cells.rule == "effort", "thinking_budget"].isna().all()
    assert cells.loc[cells.rule != "effort", "setting"].isna().all()
    assert cells.loc[cells.rule == "asked", "thinking_budget"].tolist() == [0, 4, pd.NA]
    assert tl.load_run(run.path).rules == {
        rule.label: rule for rule in [tl.Rule("operator"), *RULES[1:-1], tl.Rule("off")]
    }
    assert run.completion("p0", setting="low") == run.completion("p0", rule=tl.Effort("low"))
    with pytest.raises(InputError, match=r"setting=: \['low', 'medium', 'high'\]"):
        run.completion("p0", rule="effort")


def test_conversations_shots_and_a_system_prompt(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    data = tl.Dataset([tl.Problem("c", "", "1", messages=[*turns, {"role": "user", "content": "{budget} or 2?"}])])
    shots = [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "1"}]
    run = sweep(tmp_path, data=data, system="Be kind.", shots=shots, prompt="{question}")
    for row in dial_rows(run):
        messages, fields = by_hand(row, "{budget} or 2?", [{"role": "system", "content": "Be kind."}, *shots, *turns])
        assert [completion(run, row)] == dialled().generate(
            [messages], **fields, max_tokens=20, temperature=1, seed=row.seed
        )


def test_direct_requests_give_the_same_run(run, tmp_path):
    assert_same_run(sweep(tmp_path, direct=True), run)


def test_a_token_id_server_gives_the_same_run(run, tmp_path):
    pytest.importorskip("fastapi")
    from thinklab.server import running

    with running(dialled()) as url:
        assert_same_run(sweep(tmp_path, tl.connect(url, tokenizer="demo", chat_template=TEMPLATE)), run)


def test_a_chat_request_carries_the_level_as_a_field(run, tmp_path):
    pytest.importorskip("fastapi")
    from thinklab.server import running

    with running(dialled()) as url:  # the client's own template has no levels
        model = tl.connect(url, tokenizer="demo", chat_template=TURNS, chat_only=True)
        served = sweep(tmp_path, model, rules=[EFFORT, ASKED])
    for row in served.samples.itertuples():
        assert completion(served, row).token_ids == completion(run, row).token_ids


def test_the_unlimited_cell_of_prompted_costs_nothing_more(tmp_path):
    model = dialled()
    sweep(tmp_path, model, rules="operator", thinking=[None])
    run, tokens = generated_by(model, lambda: sweep(tmp_path, model, rules=[ASKED, TOLD, SYSTEM], thinking=[None]))
    assert tokens == 0
    assert run.completion("p1", rule="asked") == tl.load_run(tmp_path).completion("p1", rule="operator")


def test_another_level_or_budget_generates_only_what_is_new(tmp_path):
    model = dialled()
    sweep(tmp_path / "grown", model, rules=[tl.Effort(["high", "low"]), ASKED], thinking=[4])
    _, new = generated_by(
        model, lambda: sweep(tmp_path / "new", model, rules=[tl.Effort("medium"), ASKED], thinking=[8])
    )
    more = {"rules": [tl.Effort(["medium"]), ASKED], "thinking": [4, 8]}
    assert generated_by(model, lambda: sweep(tmp_path / "grown", model, **more))[1] == new > 0
    whole = {"rules": [EFFORT, ASKED], "thinking": [4, 8]}
    assert_same_run(tl.load_run(tmp_path / "grown"), sweep(tmp_path / "fresh", **whole))
    assert generated_by(model, lambda: sweep(tmp_path / "grown", model, **whole))[1] == 0


@pytest.mark.parametrize("rule", [tl.Effort([1], "thinking_budget"), tl.Prompted("{budget} {question}", label="asked")])
def test_a_label_keeps_its_meaning_in_a_folder(rule, run):
    with pytest.raises(InputError, match="the rule labelled"):
        sweep(run.path, rules=["operator", rule])


@pytest.mark.parametrize("direct", [False, True])
def test_an_interrupted_run_opens_and_is_finished(direct, run, tmp_path):
    few = {"engine": {"max_num_seqs": 8}}
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, interrupt(dialled(**few), 70 if direct else 45), direct=direct)
    partial = tl.load_run(tmp_path)
    assert partial.partial
    assert len(partial.samples) > 0
    assert not partial.recommend().certified
    assert_same_run(sweep(tmp_path, direct=direct), run)


def test_a_dry_run_counts_a_trunk_for_each_value(tmp_path):
    options = {"rules": [EFFORT, ASKED], "response": None, "dry_run": True}
    estimate = sweep(tmp_path, **options)
    assert (estimate.cells, estimate.max_generated_tokens) == (6, 3 * 6 * 20)
    assert not list(tmp_path.iterdir())
    assert sweep(tmp_path, **options | {"dry_run": False}).cost.generated_tokens <= estimate.max_generated_tokens


def test_regrading_keeps_the_settings_apart(run, tmp_path):
    def even(reply, answer):
        return len(reply) % 2 == 0

    stored = run.regrade(even, out=tmp_path)
    pd.testing.assert_frame_equal(stored.samples, run.regrade(even).samples)
    assert stored.samples.query("rule == 'effort'").groupby("problem_id")["correct"].nunique().max() == 2


def test_verdicts_that_come_later_find_their_level(run, tmp_path):
    def failing(reply, answer):
        if not (tmp_path / "up").exists():
            raise ConnectionError
        return len(reply) % 2 == 0

    assert sweep(tmp_path / "run", grader=failing).ungraded
    (tmp_path / "up").touch()
    pd.testing.assert_frame_equal(sweep(tmp_path / "run", grader=failing).samples, run.regrade(failing).samples)


def test_agreement_is_with_the_ordinary_prompt_and_never_with_a_level(tmp_path):
    options = {"thinking": [None], "response": None, "samples": 2}
    levels = sweep(tmp_path / "levels", rules=tl.Effort(["low", "high"]), grader="agreement", **options)
    plain = sweep(tmp_path / "plain", rules="operator", grader="agreement", **options)
    assert levels.complete
    assert set(levels.samples["rule"]) == {"effort"}
    assert levels.references.responses == plain.references.responses


def test_the_command_line_takes_both_as_json(tmp_path, capsys):
    rules = json.dumps([{"kind": "effort", "levels": ["low", "high"]}, ASKED.to_json()])
    words = ["sweep", "--model", "demo", "--data", "demo", "--limit", "2", "--max-tokens", "12", "--no-progress"]
    words += ["--chat-template", "{{ reasoning_effort }}" + TURNS, "--thinking", "4,none", "--out", str(tmp_path)]
    assert main([*words, "--rules", rules]) == 0
    assert tl.load_run(tmp_path).samples["setting"].dropna().unique().tolist() == ["low", "high"]
    assert " low " in capsys.readouterr().out
    assert main([*words, "--rules", "effort"]) == 2
    assert "tl.Effort(" in capsys.readouterr().err


def test_the_rules_of_a_plain_prompt_give_no_warning(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep(tmp_path / "clean", dry_run=True)
    assert not caught


def test_a_rule_that_drops_the_ordinary_instructions_is_pointed_out(tmp_path):
    options = {"prompt": "{question}\nBox it.", "system": "Be kind.", "dry_run": True}
    for rule, words in ((ASKED, "Box it."), (SYSTEM, "Be kind.")):
        with warns("wording_dropped", f"'{words}'"):
            sweep(tmp_path, rules=rule, **options)
    whole = tl.Prompted("{question}\nBox it. Think {budget}.", system="Be kind. Think {budget}.")
    with warnings.catch_warnings(action="error"):
        sweep(tmp_path, rules=whole, **options)


def test_a_datasets_own_setting_column_stays_unless_a_rule_needs_the_name(tmp_path):
    rows = [tl.Problem(f"p{n}", f"Hi {n}", "1", metadata={"setting": "ab"[n % 2]}) for n in range(10)]
    data, options = tl.Dataset(rows, prompt="{question}"), {"thinking": [2, None], "response": None}
    run = sweep(tmp_path, data=data, rules="operator", **options)
    run.samples.to_csv(tmp_path / "table.csv")
    for table in (run.samples, pd.read_csv(tmp_path / "table.csv")):
        assert summarize(table)["problems"].tolist() == [10, 10]
        assert summarize(table, by="setting")["setting"].tolist() == ["a", "a", "b", "b"]
    assert {"setting a", "setting b"} <= {
        line.get_label() for line in run.plot("budget", by="setting", ax=Figure().add_subplot()).lines
    }
    both = sweep(tmp_path / "both", data=data, rules=["operator", EFFORT], **options)
    assert set(both.samples["problem_setting"]) == {"a", "b"}
    assert len(both.summary(by="problem_setting")) == 2 * 5
