import pytest


@pytest.fixture(params=["this card's", "portable"])
def kernels(request, monkeypatch):
    """On Hopper, also what other cards run."""
    if request.param == "portable":
        from thinklab.engine.backends.cuda import driver

        if not driver.is_hopper():
            pytest.skip("these are this card's own")
        monkeypatch.setattr(driver, "is_hopper", lambda: False)
