"""A program that was written against a release keeps working.

`0.1.0/surface.json` is what `surface()` gave on that release. Never remake it; a new release adds a folder of its own.
"""

import json
from pathlib import Path

import httpx
import pytest

from tests.released.surface import describe, flags, look_up
from thinklab.server import running

RELEASED = json.loads((Path(__file__).parent / "0.1.0" / "surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """The ways in which a call that suits the parameters `old` may fail with `new`, or mean something else."""
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default and now[name][2] != default:
            yield f"{name} has another default"
    for name in now.keys() - {name for name, *_ in old}:
        if not now[name][2] and not now[name][1].startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("new", "found"),
    [
        (lambda a, b=1, more=2, *, c=2, d=3: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=0, *, c=2: None, ["b has another default"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
    ],
)
def test_what_counts_as_a_break(new, found):
    old = describe(lambda a, b=1, *, c=2: None)
    assert list(breaks(old["parameters"], describe(new)["parameters"])) == found


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_released_name(path):
    old, new = RELEASED["names"][path], describe(look_up(path))
    assert set(old.get("attributes", ())) <= set(new.get("attributes", ()))
    meant = ["speculative_tokens has another default"] if path == "load_model" else []  # drafts are on by default
    assert list(breaks(old.get("parameters", []), new.get("parameters", []))) == meant
    for name, parameters in old.get("methods", {}).items():
        assert list(breaks(parameters, new["methods"][name])) == [], name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) <= set(flags(command))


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
