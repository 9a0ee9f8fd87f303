import pytest

import thinklab as tl


@pytest.mark.parametrize("server", [None, "vllm", "thinklab"])
def test_the_request_of_an_import_has_no_cap_that_nobody_measured(tmp_path, server):
    rows = [{"question": f"Q{n}?", "answer": "1", "output": r"<think>So it is</think>\boxed{1}"} for n in range(3)]
    run = tl.import_traces(rows, tokenizer="demo", thinking=[2], response=[None], out=tmp_path / "run", progress=False)
    for found in (run.recommend(server=server), run.best(mean_tokens=100, server=server)):
        assert found.thinking_budget is None
        assert found.request is not None
        assert "max_tokens" not in found.request
    assert "Request for" in (text := run.report(tmp_path / "report.tex", server=server).read_text())
    assert '"max' not in text
