"""No generated token is lost or written again and again, and an extension touches only what it needs."""

import os
import shutil
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

import thinklab as tl
from tests.engine.scripted import OPENING, erratic, scripted
from tests.sweeps.helpers import assert_same_run, completions, interrupt, interrupted, stored_tokens, sweep
from thinklab.errors import BackendError
from thinklab.runs import shards, writer
from thinklab.runs.index import ShardIndex
from thinklab.sweeps.sources import base

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
LONG = {"thinking": [10, None], "response": [3], "rules": "operator", "samples": 1, "max_tokens": 120}


def rambling():
    """It never closes its thinking, so every trunk is as long as it may be."""

    def make_scores(chat):
        logits = np.full(chat.vocabulary_size, -50.0)
        logits[chat.vocabulary.encode(" has 1 2")] = 0
        return lambda history: logits

    return scripted(make_scores, chat_template=OPENING)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("unbroken"), rambling(), **LONG)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(writer, "SAVE_SECONDS", 0)
    monkeypatch.setattr(base, "KEEP_SECONDS", 0)


def generated(*models):
    return sum(model.engine.counts.generated_tokens for model in models)


@pytest.mark.parametrize("error", [KeyboardInterrupt, BackendError("out of memory")])
def test_trunks_under_way_are_saved_and_go_on(error, unbroken, tmp_path):
    model = rambling()
    for _ in range(3):
        with pytest.raises((KeyboardInterrupt, BackendError)):
            sweep(tmp_path, interrupt(model, 30, error), **LONG)
    assert tl.Run(tmp_path).samples["thinking_budget"].tolist() == [10] * 6  # the forks, and no trunk
    assert_same_run(run := sweep(tmp_path, model, **LONG), unbroken)
    assert generated(model) == run.cost.generated_tokens == unbroken.cost.generated_tokens
    assert not (tmp_path / "growing").exists()


@pytest.mark.parametrize("lost", [None, 5])
def test_a_kill_loses_only_the_last_stretch_and_nothing_is_written_twice(lost, eager, unbroken, tmp_path):
    model, folder = rambling(), tmp_path / "killed"
    start = model.engine.backend.start

    def copying(step):  # the folder as a kill would leave it
        if model.engine.counts.steps == 60:
            shutil.copytree(tmp_path / "run", folder)
            copying.generated = generated(model)
        return start(step)

    model.engine.backend.start = copying
    sweep(tmp_path / "run", model, **LONG)
    assert copying.generated - 6 <= stored_tokens(folder) <= copying.generated + 6  # a step; a marker for each fork
    if lost:
        sorted(folder.glob("growing/*"))[lost].write_bytes(b"")
    assert_same_run(sweep(folder, again := rambling(), **LONG), unbroken)
    redone = generated(again) + copying.generated - unbroken.cost.generated_tokens
    assert 6 * 30 < redone < 6 * 50 if lost else redone <= 6


def test_a_growing_extension_is_taken_up_too(unbroken, tmp_path):
    model = rambling()
    sweep(tmp_path, model, **LONG | {"thinking": [10]})
    interrupted(tmp_path, model, 50, **LONG)
    assert_same_run(sweep(tmp_path, model, **LONG), unbroken)
    assert generated(model) == unbroken.cost.generated_tokens
    assert stored_tokens(tmp_path) == stored_tokens(unbroken.path)


def test_direct_requests_keep_the_cells_that_ended(tmp_path):
    expected, model = sweep(tmp_path / "unbroken", rambling(), **LONG, direct=True), rambling()
    interrupted(tmp_path / "run", model, 50, **LONG, direct=True)
    assert_same_run(sweep(tmp_path / "run", again := rambling(), **LONG, direct=True), expected)
    assert generated(again) == 6 * 120


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("first", ["generating", "saving"])
def test_more_interrupts_do_not_break_the_save(first, interruptible, unbroken, tmp_path, monkeypatch):
    model, write, handler = rambling(), shards.write_shard, signal.getsignal(signal.SIGINT)
    start = model.engine.backend.start

    def pressing(*arguments):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
        return write(*arguments)

    def starting(step):
        if model.engine.counts.steps == 40 and first == "generating":
            os.kill(os.getpid(), signal.SIGINT)
        elif model.engine.counts.steps == 40:
            patch.setattr(writer, "SAVE_SECONDS", 0)
            patch.setattr(base, "KEEP_SECONDS", 0)
        return start(step)

    with monkeypatch.context() as patch:
        patch.setattr(shards, "write_shard", pressing)
        patch.setattr(model.engine.backend, "start", starting)
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path, model, **LONG)
    assert signal.getsignal(signal.SIGINT) is handler
    assert 0 < generated(model) < unbroken.cost.generated_tokens
    assert_same_run(sweep(tmp_path, model, **LONG), unbroken)
    assert generated(model) == unbroken.cost.generated_tokens


def test_one_more_budget_writes_only_its_forks_and_reads_no_whole_record(unbroken, tmp_path, monkeypatch):
    folder, more = shutil.copytree(unbroken.path, tmp_path / "run"), LONG | {"thinking": [10, 20, None]}
    before = {path: path.read_bytes() for path in folder.glob("shards/*")}
    with monkeypatch.context() as patch:
        patch.setattr(ShardIndex, "record", None)
        run = sweep(folder, rambling(), **more)
    assert all(path.read_bytes() == data for path, data in before.items())
    [new] = set(folder.glob("shards/*")) - set(before)
    assert [len(cells) for cells in pq.read_table(new)["cells"].to_pylist()] == [1] * 6
    assert stored_tokens(folder) - stored_tokens(unbroken.path) == 6 * 5  # a marker, three tokens and the end
    assert_same_run(run, sweep(tmp_path / "fresh", rambling(), **more))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_shard_takes_only_the_parts_that_build_on_it(lost, tmp_path, tmp_path_factory):
    steps = [{"thinking": [4]}, {"thinking": [0, 4]}, {}]
    expected = [sweep(tmp_path, **options) for options in steps]
    sorted(tmp_path.glob("shards/*"))[lost].unlink()
    assert len(tl.Run(tmp_path).samples) == (len(expected[0].samples) if lost else 0)
    assert_same_run(sweep(tmp_path), sweep(tmp_path_factory.mktemp("whole")))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("less", [{"thinking": [4], "rules": "operator"}, {"response": [2]}, {"rules": ["operator"]}])
def test_the_cost_of_fewer_cells_is_that_of_a_run_of_those_cells(less, direct, tmp_path):
    sweep(tmp_path / "all", direct=direct)
    fewer, fresh = (sweep(tmp_path / name, scripted(erratic), direct=direct, **less) for name in ("all", "fresh"))
    assert fewer.cost.per_cell_tokens == fresh.cost.per_cell_tokens
    assert fewer.cost.generated_tokens == pytest.approx(fresh.cost.generated_tokens, rel=0.02)
    assert tl.load_run(tmp_path / "all").cost.generated_tokens > 1.1 * fewer.cost.generated_tokens


@pytest.mark.parametrize("options", [{"logprobs": True}, {"rules": [tl.EarlyExit("agreement", 2, every=4), "wait"]}])
def test_rows_that_are_stored_before_their_sample_ends_give_the_same_run(options, tmp_path, monkeypatch):
    expected, model = sweep(tmp_path / "whole", **options), scripted(erratic)
    monkeypatch.setattr(base, "KEEP_SECONDS", 0)
    early = interrupted(tmp_path / "early", model, 12, **options)
    assert early.samples.groupby(["problem_id", "sample"]).size().min() < expected.samples["cell"].nunique()
    whole = completions(expected)
    assert all(each in whole for each in completions(early))
    assert_same_run(run := sweep(tmp_path / "early", model, **options), expected)
    assert run.probes().equals(expected.probes())
    assert stored_tokens(run.path) == stored_tokens(expected.path)
    assert run.cost.generated_tokens == pytest.approx(expected.cost.generated_tokens, rel=0.05)
