"""Run folders of format version 2 open whole. 54e88ad wrote them and `recorded.json.gz`: never remake them."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import thinklab as tl
from tests.released import format_2
from thinklab.analysis.deployment import Deployment
from thinklab.analysis.source import RunView

STORED = Path(__file__).parent / "format-2"
RECORDED = json.loads(gzip.decompress((STORED / "recorded.json.gz").read_bytes()))
pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


def assert_holds(run, recorded):
    """Later releases may add columns."""
    found = json.loads(json.dumps(format_2.record_of(run)))
    for table in ("rows", "summary", "probes"):
        pairs = zip(found[table], recorded[table], strict=True)
        assert [{name: row[name] for name in old} for row, old in pairs] == recorded[table]


@pytest.mark.parametrize("name", RECORDED)
def test_it_opens_whole_and_no_file_changes(name, tmp_path):
    folder = copy_of(name, tmp_path)
    before, run = files(folder), tl.load_run(folder)
    assert run.complete == (name != "partial")
    assert_holds(run, RECORDED[name])
    assert files(folder) == before


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - {"partial"}))
def test_its_cells_keep_their_requests_and_injected_sequences(name):
    view = RunView(tl.load_run(STORED / name))
    deployment, cells = Deployment(view, view.grid()), view.grid().cells
    found = [
        [c.rule, c.thinking_budget, c.response_budget, c.setting, deployment.request(c), deployment.injected(c)]
        for c in cells
    ]
    assert found == RECORDED[name]["requests"]
