"""The routes that a release served still answer."""

import httpx
import pytest

from thinklab.server import running


def test_the_released_routes_answer_with_their_fields(demo):
    pytest.importorskip("fastapi")
    short = {"max_tokens": 2}
    routes = [
        ("/health", None, {"status"}),
        ("/v1/models", None, {"object", "data"}),
        ("/v1/models/demo", None, {"id", "max_model_len", "fingerprint", "dtype", "tokenizer", "think_end"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], **short}, {"choices", "usage"}),
        ("/v1/completions", {"prompt": [1, 2], **short}, {"choices", "usage"}),
        ("/tokenize", {"prompt": "Hi"}, {"tokens", "count"}),
    ]
    with running(demo) as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        for route, body, fields in routes:
            answer = client.post(route, json=body) if body else client.get(route)
            assert (answer.status_code, fields - answer.json().keys()) == (200, set()), route
