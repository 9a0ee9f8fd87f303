import pytest

from thinklab.server import running

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")


@pytest.fixture(scope="package")
def url(demo):
    with running(demo) as url:
        yield url


@pytest.fixture(scope="package")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120) as client:
        yield client


@pytest.fixture(scope="package")
def question(demo_data):
    return demo_data[1].question


@pytest.fixture(scope="package")
def messages(question):
    return [{"role": "user", "content": question}]
