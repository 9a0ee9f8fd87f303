"""Requests that meet in the engine. The tests let its steps through one by one, so none depends on timing."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from tests.server.helpers import chat, client_of, wait_until
from thinklab.server import running
from thinklab.server.worker import EngineThread


class Gate:
    """Holds each step of the engine until it is allowed, and notes what the worker was told meanwhile."""

    def __init__(self, engine, monkeypatch):
        self.allowed = threading.Semaphore(0)
        self.batches, self.calls, self.error = [], [], None
        step = engine.step

        def gated():
            assert self.allowed.acquire(timeout=60)
            if error := self.error:
                self.error = None
                raise error
            advanced = step()
            self.batches.append(len(advanced))
            return advanced

        monkeypatch.setattr(engine, "step", gated)
        for name in ("submit", "cancel"):
            monkeypatch.setattr(EngineThread, name, self._noted(name, getattr(EngineThread, name)))

    def _noted(self, name, method):
        return lambda worker, job: (method(worker, job), self.calls.append((name, job)))

    def wait_for(self, name, count=1):
        wait_until(lambda: [called for called, _ in self.calls].count(name) >= count)

    def open(self):
        self.allowed.release(10_000)


@pytest.fixture
def gate(demo, monkeypatch):
    gate = Gate(demo.engine, monkeypatch)
    yield gate
    gate.open()


def test_concurrent_requests_share_a_batch(client, demo, demo_data, gate):
    asks = [([{"role": "user", "content": demo_data[i].question}], 4 + i) for i in range(5)]
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(chat, client, m, seed=1, reasoning_max_tokens=n, max_tokens=20) for m, n in asks]
        gate.wait_for("submit", 5)
        gate.open()
        answers = [future.result().choices[0].message for future in futures]
    assert max(gate.batches) == 5
    assert len(gate.batches) <= 22
    for (messages, budget), answer in zip(asks, answers, strict=True):
        [alone] = demo.generate([messages], seed=1, reasoning_max_tokens=budget, max_tokens=20)
        assert (answer.reasoning_content, answer.content) == (alone.thinking, alone.reply)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_that_request_alone(client, url, demo, messages, gate, stream):
    body, address = json.dumps({"messages": messages, "n": 2, "stream": stream}), urlsplit(url)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with ThreadPoolExecutor(1) as pool:
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            gate.wait_for("submit")
            other = pool.submit(chat, client, messages, max_tokens=15)
            gate.wait_for("submit", 2)
            gate.allowed.release(3)
            wait_until(lambda: len(gate.batches) == 3)
        gate.wait_for("cancel")
        gate.open()
        assert other.result().usage.completion_tokens == 15
    assert all(3 <= len(s.trace.tokens) <= 4 and not s.finished for s in gate.calls[0][1].sequences)
    with demo.exclusive() as engine:
        assert engine.scheduler.pool.available == engine.backend.capacity.pages


def test_a_failed_step_fails_its_requests_and_serving_goes_on(client, messages, gate, caplog):
    with ThreadPoolExecutor(2) as pool:
        whole = pool.submit(chat, client, messages)
        streamed = pool.submit(lambda: list(chat(client, messages, stream=True)))
        gate.wait_for("submit", 2)
        gate.allowed.release(2)
        wait_until(lambda: len(gate.batches) == 2)
        gate.error = MemoryError("private detail")
        gate.open()
        for future, kind in ((whole, openai.InternalServerError), (streamed, openai.APIError)):
            with pytest.raises(kind, match="MemoryError") as caught:
                future.result()
            assert "private detail" not in str(caught.value)
    assert "private detail" in caplog.text
    assert chat(client, messages, max_tokens=3).usage.completion_tokens == 3


def test_stopping_answers_the_requests_under_way_and_frees_the_model(demo, messages, gate, monkeypatch):
    close = EngineThread.close

    def close_then_open(worker):
        closing = threading.Thread(target=close, args=(worker,))
        closing.start()
        wait_until(lambda: not worker._inbox.empty())
        gate.open()
        closing.join()

    monkeypatch.setattr(EngineThread, "close", close_then_open)
    with ThreadPoolExecutor(1) as pool:
        with running(demo) as url:
            future = pool.submit(chat, client_of(url), messages)
            gate.allowed.release()
            wait_until(lambda: gate.batches)
        with pytest.raises(openai.InternalServerError, match="shutting down") as caught:
            future.result()
    assert caught.value.status_code == 503
    assert demo.generate([messages], max_tokens=2)[0].total_tokens == 2
