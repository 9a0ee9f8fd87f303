"""A server's address and credentials. Only requests carry the credentials: no text made here shows them."""

import base64
import copy
import ipaddress
import json
import os
import re
import ssl
import urllib.request
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus, unquote_plus

import httpx

from thinklab.errors import InputError
from thinklab.remote.extra_body import HIDDEN, ExtraBody

KEY_VARIABLE = "THINKLAB_API_KEY"
_V1 = "/v1"
_ROUTE = re.compile(r"(/chat/completions|(?<=/v1)/models|(?<=/v1)/completions)$")
_VERSION = re.compile(r"/v\d")
_GENERATES = re.compile(r"/(completions?|generate|chat)$")
_CONNECT_SECONDS = 10.0
_SHORTEST_SECRET = 4  # hiding a shorter text would only garble messages


class Endpoint:
    def __init__(self, url: str, api_key: str | None = None, extra_body: Any = None) -> None:
        given, self.extra_body = _parsed(url), ExtraBody(extra_body)
        base, names_route = _ROUTE.subn("", given.path.rstrip("/"))
        path = base.removesuffix(_V1)
        # What lies between the address and /chat/completions, the likeliest first. A path such as /v1beta/openai is a
        # service's base URL, and one such as /llm may just as well be a proxy's prefix.
        self._bases = [_V1, ""] if path and path == base else [_V1]
        if path == base and (names_route or _VERSION.search(path)):
            self._bases = ["", _V1]
        self._root = httpx.URL(scheme=given.scheme, host=given.host, port=given.port, path=path)
        self.address = str(self._root).rstrip("/")
        self._query = given.query
        self._urls: dict[str, httpx.URL] = {}
        self._headers = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "thinklab"}
        secrets = [given.password or given.username, *self.extra_body.secrets]
        for pair in given.query.decode().split("&"):  # one without = is all value
            secrets += [value := pair.split("=", 1)[-1], unquote_plus(value)]
        if given.userinfo:
            if api_key is not None:
                raise InputError("the URL holds a user name, and api_key is given too: give only one", "api_key")
            secrets.append(base64.b64encode(f"{given.username}:{given.password}".encode()).decode())
            self._headers["Authorization"] = f"Basic {secrets[-1]}"
        elif key := _checked_key(os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key):
            secrets.append(key)
            self._headers["Authorization"] = f"Bearer {key}"
        spellings = {s for text in secrets for s in (text, quote(text), quote_plus(text), json.dumps(text)[1:-1])}
        self._secrets = sorted((text for text in spellings if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)

    def __repr__(self) -> str:
        return f"<Endpoint {self.address}>"

    def describe(self) -> dict[str, Any]:
        """What a run records of it."""
        extra_body = self.extra_body.shown(self.redact)
        return {"address": self.address, **({"extra_body": extra_body} if extra_body else {})}

    @property
    def has_credentials(self) -> bool:
        return "Authorization" in self._headers

    @property
    def remote_host(self) -> str | None:
        return None if _is_loopback(self._root.host) else self._root.host

    def readings(self) -> list["Endpoint"]:
        """This endpoint under each base that its URL may mean."""
        return list(map(self._under, self._bases))

    def as_base_url(self) -> "Endpoint":
        """The URL as OpenAI's clients read it, which add no /v1 to a path."""
        return self._under(min(self._bases))

    def _under(self, base: str) -> "Endpoint":
        other = copy.copy(self)
        other._bases = [base, *(each for each in self._bases if each != base)]
        return other

    def path(self, path: str) -> str:
        """Where a route lies. Those of OpenAI's API are named with /v1, whatever the base."""
        return self._bases[0] + path.removeprefix(_V1) if path.startswith(f"{_V1}/") else path

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return text

    def request(self, path: str, body: dict[str, Any] | None) -> httpx.Request:
        if body is not None and _GENERATES.search(path):
            body = self.extra_body.added_to(body)
        if (url := self._urls.get(path := self.path(path))) is None:
            query = ("&" if "?" in path else "?") + self._query.decode() if self._query else ""
            url = self._urls[path] = httpx.URL(self.address + path + query)
        return httpx.Request(
            "GET" if body is None else "POST",
            url,
            headers=self._headers,
            content=None if body is None else json.dumps(body, separators=(",", ":")).encode(),
            extensions={"timeout": {"connect": _CONNECT_SECONDS}},
        )

    def transport(self) -> httpx.AsyncHTTPTransport:
        """One connection. Unlike a client, a bare transport logs no URL and follows no redirect to another host."""
        return httpx.AsyncHTTPTransport(**self._transport_options)

    @cached_property
    def _transport_options(self) -> dict[str, Any]:
        host, proxies = self._root.host, urllib.request.getproxies()
        direct = _is_loopback(host) or urllib.request.proxy_bypass(host)
        proxy = None if direct else proxies.get(self._root.scheme) or proxies.get("all")
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        # Loading the certificates takes a while. A context without any trusts nobody, and plain HTTP never uses it.
        secure = self._root.scheme == "https" or proxy
        return {
            "proxy": proxy,
            "verify": httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        }


def _parsed(url: Any) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip()) if isinstance(url, str) else httpx.URL()
    except httpx.InvalidURL:
        parsed = httpx.URL()
    # An @ past the host means a password with a character that ended the host early.
    stray = b"@" in parsed.raw_path.partition(b"?")[0] or "@" in parsed.fragment
    if parsed.scheme not in ("http", "https") or not parsed.host or stray or (parsed.port or 0) > 65535:
        raise InputError(
            "a server's URL looks like http://127.0.0.1:8000, and this one does not (it is not shown, as it may hold "
            "a password; special characters in one must be percent-encoded)",
            "url",
        )
    return parsed


def _checked_key(key: Any) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[ -~]*", key.strip()):
        raise InputError(f"the API key (api_key, or {KEY_VARIABLE}) must be one line of ASCII text", "api_key")
    return key.strip()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
