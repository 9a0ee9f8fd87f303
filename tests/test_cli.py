"""The command line, as a user meets it."""

import argparse
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import typing

import pytest

import thinklab as tl
from thinklab import cli
from thinklab.cli import flags
from thinklab.engine.backends.cuda.probe import cuda_obstacle

pytest.importorskip("paddle")
DEMO = ["sweep", "--model", "demo", "--data", "demo", "--limit", "3"]


def test_a_sweep_prints_the_table_and_writes_the_chart_and_a_report_follows(tmp_path, capsys):
    options = ["--thinking", "0,16,none", "--response", "8,none", "--temperature", "0", "--max-tokens", "200"]
    assert cli.main([*DEMO, *options, "--prompt", "{question}", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    run = tl.load_run(tmp_path)
    assert len(run.samples) == 3 * 6
    assert (run.settings["max_tokens"], run.settings["sampling"]["temperature"]) == (200, 0)
    assert len(re.findall(r"^ *(0|16|unlimited) +(8|unlimited) +\d", printed, re.MULTILINE)) == 6
    assert "synthetic problems" in printed
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main(["report", str(tmp_path)]) == 0
    assert "synthetic problems" in (tmp_path / "report.html").read_text()
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "rows.csv"), "--table", "samples"]) == 0
    assert "predicted" in (tmp_path / "rows.csv").read_text()


def test_a_sweep_answers_first_and_once_at_the_tolerance_that_it_stopped_for(tmp_path, capsys):
    assert cli.main([*DEMO, "--thinking", "0,none", "--until", "0.4", "--out", str(tmp_path)]) == 0
    printed, run = " ".join(capsys.readouterr().out.split()), tl.load_run(tmp_path)
    assert printed.startswith(run.recommend(0.4).headline)
    places = [printed.index(part) for part in ("tolerance of 40 points", "Chart: ", "acc%", "Request for", "Run: ")]
    assert places == sorted(places)
    assert printed.count("synthetic problems") == 1
    assert "tolerance of 40 points" in run.report(tmp_path / "report.tex").read_text()


def test_the_data_seed_picks_the_problems_and_the_seed_does_not(tmp_path):
    def problems(*flags):
        out = tmp_path / flags[0]
        assert cli.main([*DEMO, "--thinking", "0", "--response", "1", *flags, "--out", str(out)]) == 0
        return list(tl.load_run(out).problems)

    assert problems("--seed", "5") == [problem.id for problem in tl.load_dataset("demo", limit=3)]
    assert problems("--data-seed", "5") == [problem.id for problem in tl.load_dataset("demo", limit=3, seed=5)]


def test_rules_as_json_a_text_marker_and_a_users_file(tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"question": "One?", "answer": "1"}\n')
    rules = json.dumps([{"kind": "processor", "stop_sentence": "So,", "label": "mine"}, "off"])
    arguments = [
        "--data",
        str(tmp_path / "mine.jsonl"),
        "--rules",
        rules,
        "--think-end",
        r"\nAnswer:",
        "--thinking",
        "4",
    ]
    assert cli.main(["sweep", "--model", "demo", *arguments, "--response", "2", "--out", str(tmp_path / "run")]) == 0
    assert "So,\nAnswer:" in "".join(
        span.text for span in tl.load_run(tmp_path / "run").completion("p0", 0, 4, 2).spans
    )


def test_every_keyword_of_sweep_and_load_model_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        cli.main(["sweep", "--help"])
    text = capsys.readouterr().out
    names = [*inspect.signature(tl.sweep).parameters, *list(inspect.signature(tl.load_model).parameters)[1:]]
    assert [name for name in names if f"--{name.replace('_', '-')}" not in text] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--thinking", "-1,4"], "at least 0"),
        (["--thinking", "8,8"], "repeated"),
        (["--thinking", "1.5"], "whole numbers"),
        (["--model", "./nowhere"], "does not exist"),
        (["--data", "empty.jsonl"], "empty.jsonl"),
        (["--max-model-len", "8"], "no room in the model's context"),
        (["--served-model", "demo"], "only when --model is a server's URL"),
        (["--backend", "cuda"], "cuda back end cannot run"),
    ],
)
def test_bad_input_is_one_message_and_a_non_zero_exit(arguments, message, tmp_path, monkeypatch, capsys):
    if "cuda" in arguments and cuda_obstacle() is None:
        pytest.skip("this machine has a GPU")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    try:
        status = cli.main([*DEMO, *arguments])
    except SystemExit as refusal:
        status = refusal.code
    assert status in (1, 2)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "results").exists()


def test_doctor_names_the_back_end_that_a_model_then_gets(capsys):
    assert cli.main(["doctor"]) == 0
    assert f"The {tl.load_model('demo').backend} back end would run" in capsys.readouterr().out


def test_inject_adds_each_sequence_beside_the_rules_that_can_take_one(tmp_path, capsys):
    grid = [*DEMO, "--thinking", "4", "--response", "2", "--no-progress", "--out", str(tmp_path)]
    sequences = ["--inject", r"\n</think>\n", "--inject-ids", "5,703"]
    assert cli.main([*grid, "--rules", "operator,off", *sequences]) == 0
    added = [tl.Rule("operator", inject=sequence) for sequence in ("\n</think>\n", [5, 703])]
    assert list(tl.load_run(tmp_path).rules.values()) == [tl.Rule("operator"), tl.Rule("off"), *added]
    assert cli.main([*grid, "--rules", "sglang", *sequences]) == 2
    assert "--inject needs a rule whose sequence can be set" in capsys.readouterr().err


def test_the_help_imports_nothing_slow():
    code = "import sys; from thinklab import cli; import atexit; atexit.register(lambda: print(*sys.modules)); "
    printed = subprocess.check_output([sys.executable, "-c", code + "cli.main(['sweep', '--help'])"], text=True)
    assert "--thinking" in printed
    assert {"numpy", "pandas", "pydantic", "httpx"}.isdisjoint(printed.splitlines()[-1].split())


@pytest.mark.parametrize("name", flags._FILES)
def test_each_flag_is_read_as_the_type_that_its_keyword_takes(name):
    module = flags._FILES[name].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    function = pkgutil.resolve_name(f"thinklab.{module}:{name}")
    parser = argparse.ArgumentParser(add_help=False)
    flags.Flags(parser, name, name)
    hints = typing.get_type_hints(function)
    for action in parser._actions:
        types = set(typing.get_args(hints[action.dest]) or [hints[action.dest]])
        assert action.help, action.dest
        if action.type is str:
            assert types & {str, typing.Any}, action.dest
            assert not types & {int, float, bool}, action.dest
