"""Who may use the server."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping

from thinklab.errors import InputError
from thinklab.server.refusal import Refusal

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d+)?")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class Access:
    """With a key, whoever sends it. Without one, programs on this machine but not the pages in its browser."""

    def __init__(self, host: str, api_key: str | None) -> None:
        if api_key and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]+", api_key)):
            raise InputError("the API key must be printable ASCII without spaces, to fit an HTTP header", "api_key")
        self._names = {"localhost", host.lower()}
        self._digest = _digest(api_key) if api_key else None

    def check(self, headers: Mapping[str, str], *, needs_key: bool = True) -> None:
        if self._digest is None:
            # A page can point its own domain at 127.0.0.1, but the browser still sends that domain as the Host.
            match = _HOST_HEADER.fullmatch(headers.get("host", "").lower())
            name = (match[1] or match[2]) if match else ""
            if name not in self._names and not is_loopback(name):
                raise Refusal(
                    403,
                    "without an API key this server answers only to localhost or a loopback address in the Host "
                    "header: use one of those, or start it with THINKLAB_API_KEY set",
                    code="host_not_allowed",
                )
        elif needs_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(key.strip()), self._digest) or scheme.lower() != "bearer":
                message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
                raise Refusal(401, message, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Digests have one length, so that the time of a comparison does not even tell the key's."""
    return hashlib.sha256(key.encode()).digest()
