"""What a run records of its server: the address, and the fields that the user adds to each request."""

import pytest

import thinklab as tl
from tests.remote.standin import StandIn

KINDS = {
    "token ids": {"tokenizer": "demo"},
    "chat": {"tokenizer": "demo", "chat_only": True},
    "hosted": {"server": "hosted"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_connection_is_described_by_its_address_and_fields_without_any_credential(kind):
    with StandIn("any") as server:
        url = server.url.replace("http://", "HTTP://ann:password@") + "/v1/"
        assert "extra_body" not in tl.connect(url, **KINDS[kind]).describe()
        described = tl.connect(url, extra_body={"user": "ann", "api_key": "other"}, **KINDS[kind]).describe()
        assert (described["address"], described["extra_body"]) == (server.url, {"user": "ann", "api_key": "***"})
