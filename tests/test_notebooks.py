"""Every notebook runs, at a small size, and is stored with its charts and its conclusion."""

import json
import re
from pathlib import Path

import pytest

from tests.test_docs import anchors

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
SMALL = {
    "01": {"problems": 6, "thinking": [0, 64, None]},
    "02": {"problems": 4, "thinking": [32, None], "response": [16, None], "stated": [16]},
    "04": {
        "run_again": True,
        "source": "demo",
        "backend": "auto",
        "benchmark": "demo",
        "problems": 4,
        "thinking": [0, 32],
        "max_tokens": 80,
    },
    "05": {"problems": 6, "thinking": [0, 32, None]},
    "06": {"problems": 2},
    "07": {"problems": 4, "thinking": [0, None], "max_tokens": 80},
}


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def count_charts(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs_of(notebook))


def conclusion_of(notebook):
    [*_, output] = notebook["cells"][-1]["outputs"]
    return "".join(output.get("text") or output["data"]["text/markdown"])


@each_notebook
def test_a_stored_notebook_says_its_time_shows_progress_and_links_to_the_manual(path):
    stored = json.loads(path.read_text())
    sources = ["".join(cell["source"]) for cell in stored["cells"]]
    assert "takes about" in sources[0]
    assert "## Conclusion" in sources[-2]
    assert re.search(r"\d", conclusion_of(stored))
    assert not re.search(r"progress\W+False", "".join(sources))
    assert "load_run(" not in "".join(sources)  # A folder also holds the cells of earlier calls.
    assert not re.search(r"/(home|root|tmp|work|Users)/", re.sub(r"[\w+/=]{200,}", "", json.dumps(outputs_of(stored))))
    prose = "".join(text for text, cell in zip(sources, stored["cells"], strict=True) if cell["cell_type"] != "code")
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", prose)
    assert links
    for file, anchor in links:
        assert (path.parent / file).exists()
        assert not anchor or anchor in anchors(path.parent / file)


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_draws_its_charts_and_concludes_from_its_own_results(path, tmp_path):
    papermill = pytest.importorskip("papermill")
    stored, parameters = json.loads(path.read_text()), SMALL.get(path.name[:2], {"problems": 8})
    fresh = papermill.execute_notebook(path, tmp_path / path.name, parameters, cwd=tmp_path, progress_bar=False)
    assert count_charts(fresh) == count_charts(stored)
    assert conclusion_of(fresh) != conclusion_of(stored)


@pytest.mark.slow
def test_the_real_model_notebook_shows_the_study_with_no_download(tmp_path, monkeypatch):
    papermill = pytest.importorskip("papermill")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    path = NOTEBOOKS[3]
    fresh = papermill.execute_notebook(path, tmp_path / path.name, cwd=tmp_path, progress_bar=False)
    assert conclusion_of(fresh) == conclusion_of(json.loads(path.read_text()))
