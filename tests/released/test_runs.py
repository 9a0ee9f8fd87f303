"""What users stored with a release opens whole, and goes on without being generated again.

Release 0.1.0 wrote the folders in `0.1.0/` by the calls in `runs.py`, and `rows.json` is what it read from them. The
partial one is `local`, interrupted after its first problem. Never remake them.
"""

import json
import shutil
from pathlib import Path

import pytest

import thinklab as tl
from tests.released import runs
from tests.sweeps.helpers import assert_same_run

STORED = Path(__file__).parent / "0.1.0"
ROWS = json.loads((STORED / "rows.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def assert_holds(run, expected):
    found = [{name: row[name] for name in expected[0]} for row in runs.rows_of(run)]
    assert [row for row in expected if row not in found] == []


@pytest.mark.parametrize("name", ROWS)
def test_it_opens_whole_and_is_reported_without_a_change_to_its_files(name, tmp_path):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = copy_of(name, tmp_path)
    before, run = files(), tl.load_run(folder)
    assert (run.complete, len(run.samples)) == (name != "partial", len(ROWS[name]))
    assert_holds(run, ROWS[name])
    assert run.report(tmp_path / "summary.csv").stat().st_size > 0
    assert files() == before


def test_the_same_call_on_a_whole_run_generates_nothing(bare, tmp_path):
    run, tokens = runs.generated_by(bare, lambda: runs.local(bare, copy_of("local", tmp_path)))
    assert tokens == 0
    assert_holds(run, ROWS["local"])


@pytest.mark.parametrize("name", ["local", "partial"])
def test_it_is_completed_and_extended_with_only_what_it_lacks(name, bare, tmp_path):
    folder, more = copy_of(name, tmp_path), {"thinking": [0, 12, 30, None]}
    stored = tl.load_run(folder).cost.generated_tokens
    run, tokens = runs.generated_by(bare, lambda: runs.local(bare, folder, **more))
    fresh = runs.local(bare, tmp_path / "fresh", **more)
    assert_same_run(run, fresh)
    assert_holds(run, ROWS["local"])
    assert 0 < tokens <= fresh.cost.generated_tokens - stored


def test_an_imported_run_takes_more_budgets(tmp_path):
    more = {"thinking": [0, 5, 12, None]}
    run = runs.imported(copy_of("imported", tmp_path), **more)
    assert_same_run(run, runs.imported(tmp_path / "fresh", **more))
    assert_holds(run, ROWS["imported"])


def test_an_imported_run_is_forked_by_a_model(bare, tmp_path):
    sources = {"old": copy_of("imported", tmp_path), "new": runs.imported(tmp_path / "log").path}
    options = {"thinking": [12, None], "response": [3], "progress": False}
    old, new = (tl.sweep(bare, source, **options, out=tmp_path / name) for name, source in sources.items())
    assert_same_run(old, new)
    assert old.cost.generated_tokens <= 2 * 4  # for each sample, one response of three tokens and its end
