"""Runs that began before a model's thinking format was corrected."""

import json
import shutil
import warnings

import pandas as pd
import pytest

import thinklab as tl
from tests.analysis.test_deployment import OFF, deployment
from tests.engine.scripted import erratic, scripted
from tests.formats.standins import EOS, KINDS, chat_of, folder_of, turns, writing
from tests.logs.helpers import imported, row
from tests.sweeps.helpers import problems
from thinklab.chat.former import former_chat
from thinklab.errors import InputError, ThinklabWarning

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
TAGS = ("<think>", "</think>")
OWN_SWITCH = turns(prompt="<think>{% if thinking_budget == 0 %}</think>{% endif %}", head="{{ thinking_budget }}")
CORRECTED = {
    "to have '<think>' and '</think>', where the model has '<.START_PLAN.>'": KINDS["unknown tags"].folder,
    "tags around the response": KINDS["wrapped"].folder,
    "off by default": folder_of(turns(head="{% if enable_thinking %}Think.{% endif %}"), TAGS),
    "off rule": folder_of(OWN_SWITCH, TAGS),
}


def sweep(model, count, **options):
    defaults = {"thinking": [3, None], "rules": ["operator", "off"], "max_tokens": 30, "temperature": 1}
    return tl.sweep(model, problems(count), progress=False, **defaults | options)


def released(model):
    """The model as the release read it, whose runs are stored as the release stored them."""
    return model.with_chat(former_chat(model.chat))


def rows(run):
    return run.samples.sort_values(["problem_id", "rule", "thinking_budget"], ignore_index=True)


@pytest.mark.parametrize(("said", "folder"), CORRECTED.items(), ids=["markers", "wrapper", "default", "off"])
@pytest.mark.parametrize("direct", [False, True])
def test_the_same_call_finds_its_folder_and_goes_on_as_it_began(said, folder, direct, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = scripted(erratic, source=folder, burst=3)
    chat, first = model.chat, sweep(released(model), 1, direct=direct)
    for count in (2, 3):
        with pytest.warns(ThinklabWarning, match=f"{said}.*another out="):
            run = sweep(model, count, direct=direct)
    assert (run.path, model.chat) == (first.path, chat)
    pd.testing.assert_frame_equal(rows(run), rows(sweep(released(model), 3, direct=direct, out=tmp_path / "whole")))


def test_a_run_that_lacked_the_tokenizers_eos_goes_on_without_it(tmp_path):
    folder = shutil.copytree(folder_of(turns(), TAGS), tmp_path / "model")
    vocabulary = chat_of(turns(), TAGS).vocabulary
    named, own = map(vocabulary.token_id, ("<|bos|>", EOS))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": named}))
    model = scripted(erratic, source=folder)
    assert sweep(model, 1, out=tmp_path / "new").settings["model"]["eos_ids"] == [named, own]
    sweep(released(model), 1, out=tmp_path / "old")
    with pytest.warns(ThinklabWarning, match="other EOS tokens"):
        assert sweep(model, 2, out=tmp_path / "old").settings["model"]["eos_ids"] == [named]


def test_markers_that_the_user_changes_are_still_refused(tmp_path):
    sweep(released(scripted(erratic, source=KINDS["unknown tags"].folder)), 1, out=tmp_path)
    with pytest.raises(InputError, match="think_end: '</think>' there"):
        sweep(scripted(erratic, source=KINDS["unknown tags"].folder, think_start="[THINK]"), 1, out=tmp_path)


def test_off_rows_of_a_model_without_markers_go_on_although_off_is_now_refused(tmp_path):
    model = writing(folder_of(turns()), "7")
    data, options = tl.Dataset([tl.Problem(str(n), "Why?", "7") for n in range(2)], prompt="{question}"), {}
    options |= {"rules": "off", "thinking": [None], "progress": False}
    tl.sweep(released(model), data[:1], out=tmp_path / "old", **options)
    with pytest.warns(ThinklabWarning, match="may not have turned the thinking off"):
        assert list(tl.sweep(model, data, out=tmp_path / "old", **options).samples.correct) == [True, True]
    with pytest.raises(InputError, match="cannot be turned off"):
        tl.sweep(model, data, out=tmp_path / "new", **options)


def test_a_run_without_off_rows_takes_the_corrected_off_prompt(tmp_path):
    model = scripted(erratic, source=CORRECTED["off rule"])
    sweep(released(model), 1, rules="operator", out=tmp_path / "old")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = [sweep(model, count, out=tmp_path / "old") for count in (1, 2)]
    assert not [each for each in caught if "wrongly" in str(each.message)]
    pd.testing.assert_frame_equal(rows(runs[1]), rows(sweep(model, 2, out=tmp_path / "new")))
    assert deployment(runs[1], "vllm").request(OFF)["chat_template_kwargs"]["thinking_budget"] == 0


def test_an_import_goes_on_with_its_wrapper_in_the_reply(tmp_path):
    log = [row("Why?", "7", "<think>abc</think><response>7</response>")]
    path = imported(log, tmp_path, thinking=[0]).path / "run.json"
    stored = json.loads(path.read_text())
    del stored["format_reading"], stored["model"]["response_wrapper"]
    path.write_text(json.dumps(stored))
    with pytest.warns(ThinklabWarning, match="tags around the response"):
        found = imported(log, tmp_path, thinking=[99], response=[None]).samples.query("thinking_budget == 99")
    assert (list(found.reply), found.correct.all()) == (["<response>7</response>"], True)
