import pytest

from tests.views.stored import store


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Complete, with a certified cut at 20 tokens."""
    return store(tmp_path_factory.mktemp("runs") / "plain", problems=120)


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """Markup in every text, and every caveat: a note, a partial run, and a baseline that runs into max_tokens."""
    folder = tmp_path_factory.mktemp("runs") / "=$a$ <b id=pwned>"
    return store(folder, hostile=True, response=(2, None), max_tokens=45, finished=9, problems=10)


@pytest.fixture(scope="session")
def empty(tmp_path_factory):
    return store(tmp_path_factory.mktemp("runs") / "empty", finished=0)


@pytest.fixture
def main_chart_only(monkeypatch):
    """Charts take most of a report's time."""
    from thinklab.views.formats.content import Report

    charts = Report.charts
    monkeypatch.setattr(Report, "charts", lambda report: charts(report)[:1])
