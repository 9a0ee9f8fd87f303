"""Sends requests a bounded number at a time, and again where that may help.

The event loop is on a thread of its own: callers stay synchronous, also inside Jupyter's running loop, and an
interrupt closes every connection, which tells the server to stop generating.
"""

import asyncio
import json
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, Self

import httpx
import tenacity

from thinklab.errors import BackendError
from thinklab.remote.endpoint import KEY_VARIABLE, Endpoint

FIRST_DELAY = 0.5  # seconds; it doubles with each retry
_LONGEST_DELAY = 30.0
_LONGEST_RETRY_AFTER = 600.0
_QUICK_SECONDS = 30.0
_POLL_SECONDS = 0.5
_BILLED_RETRIES = 2
_GATEWAY_TIMEOUTS = (504, 524)
OLLAMA_LOOP = "token repeat limit reached"
_LLAMACPP_UNPARSED = "Failed to parse input"  # of one output, which its seed gives again on each try


class Rejected(BackendError):
    """The server understood a request and turned it down, so sending it again would not help."""

    def __init__(self, message: str, status: int = 400, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class KeyRefused(BackendError):
    """The server wants a key, or another one."""


class NoOutput(BackendError):
    """Each try of a request has `Failed`."""


class Garbled(Exception):
    """Raised by a call's `read` for an answer that holds no result, such as one that the server aborted."""


class Failed(Garbled):
    """The answer is well formed, and shows that this one output failed."""


class Call(NamedTuple):
    """A request, and how to read the JSON that answers it. Without a body it is a GET."""

    path: str
    body: dict[str, Any] | None = None
    read: Callable[[Any], Any] = lambda answer: answer
    optional: bool = False  # a refusal is then the result, and no failure; a refused key still is one
    quick: bool = False  # the first contact, where a wrong address should not have to wait for the retries
    timed: bool = False  # the result comes with the seconds of the try that gave it
    billed: bool = False  # any failure is then the result, so that the other calls, which are paid for, go on
    may_fail: bool = False  # `NoOutput` is then the result
    looped: Any = None  # stands for the answer where Ollama ends a loop with HTTP 500, as it would on each try


@dataclass
class _Setback(Exception):
    """A failure that is worth another try."""

    cause: str
    most_retries: int | None = None
    throttled: bool = False
    maybe_done: bool = False  # the server may have carried the request out all the same
    error: type[BackendError] = BackendError  # once the tries are spent


@dataclass(frozen=True)
class Client:
    """An endpoint, and how to talk to it. `guard` is sent first, and after a lost connection; it raises to stop."""

    endpoint: Endpoint
    concurrency: int
    timeout: float
    retries: int
    guard: Call | None = None
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = lambda body: body  # a body's last change, as it is sent

    def fetch(self, call: Call) -> Any:
        return self.fetch_all([call])[0]

    def fetch_all(self, calls: Iterable[Call]) -> list[Any]:
        results: dict[int, Any] = {}
        with Pool(self) as pool:
            for place, call in enumerate(calls):
                pool.submit(place, call)
            while pool.pending:
                results.update(pool.poll())
        return [results[place] for place in range(len(results))]


class Pool:
    """Calls under way. Leaving the `with` block cancels those that have not ended."""

    def __init__(self, client: Client) -> None:
        self.pending = 0
        self.billed_again = 0  # retries of calls that may have been billed already
        self._client, self._endpoint = client, client.endpoint
        self._ended: queue.SimpleQueue[tuple[Any, Any, Exception | None]] = queue.SimpleQueue()
        self._failure: Exception | None = None
        # From here on, only the loop's thread touches the state.
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle: list[httpx.AsyncHTTPTransport] = []  # a pool each, as a shared one slows down with its size
        self._slots, self._guarding = asyncio.Semaphore(client.concurrency), asyncio.Lock()
        self._losses, self._guarded_at = 0, -1
        self._answers = 0
        self._quiet_until = 0.0

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="thinklab-requests", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    @property
    def has_room(self) -> bool:
        return self.pending < self._client.concurrency and self._failure is None

    def submit(self, key: Any, call: Call) -> None:
        self.pending += 1
        if self._failure is None:
            self._loop.call_soon_threadsafe(self._start, key, call)

    def poll(self) -> list[tuple[Any, Any]]:
        """Waits a moment for results. A failure is raised only once those that came with it have been handed over."""
        results: list[tuple[Any, Any]] = []
        with suppress(queue.Empty):
            while True:
                key, result, error = self._ended.get(not results and not self._failure, _POLL_SECONDS)
                if error is None:
                    results.append((key, result))
                self._failure = self._failure or error
        if self._failure and not results:
            raise self._failure
        self.pending -= len(results)
        return results

    def _start(self, key: Any, call: Call) -> None:
        task = self._loop.create_task(self._run(key, call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _shut(self) -> None:
        while self._tasks:  # a cancellation can get lost inside the HTTP library, so it is repeated
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.1)
        for transport in self._idle:
            await transport.aclose()
        await self._loop.shutdown_asyncgens()

    async def _run(self, key: Any, call: Call) -> None:
        try:
            async with self._slots:
                transport = self._idle.pop() if self._idle else self._endpoint.transport()
                try:
                    self._ended.put((key, await self._persist(transport, call), None))
                finally:
                    self._idle.append(transport)
        except Exception as error:
            is_result = call.billed or (call.may_fail and isinstance(error, NoOutput))
            self._ended.put((key, error, None) if is_result else (key, None, error))

    async def _persist(self, transport: httpx.AsyncHTTPTransport, call: Call) -> Any:
        def queued(setback: _Setback) -> bool:
            """While other requests get through, a rate limit is a queue and no failure, so the tries start afresh."""
            return setback.throttled and self._answers > answers

        def gives_up(state: Any) -> bool:
            setback, retries = state.outcome.exception(), self._client.retries
            costly = call.billed and setback.maybe_done
            spent = state.attempt_number > min(
                retries, setback.most_retries or (_BILLED_RETRIES if costly else retries)
            )
            self.billed_again += costly and not spent
            return bool(spent)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, _Setback) and not queued(error)),
            wait=tenacity.wait_exponential(FIRST_DELAY, _LONGEST_DELAY) + tenacity.wait_random(0, FIRST_DELAY / 2),
            stop=gives_up,
            reraise=True,
        )
        while True:
            answers = self._answers
            try:
                return await retrying(self._guarded, transport, call)
            except _Setback as setback:
                if not queued(setback):
                    tries = retrying.statistics["attempt_number"]
                    message = f"the server at {self._endpoint.address} {setback.cause}"
                    raise setback.error(f"{message} ({tries} tries)" if tries > 1 else message) from None
            await asyncio.sleep(FIRST_DELAY * random.uniform(1, 1.5))

    async def _guarded(self, transport: httpx.AsyncHTTPTransport, call: Call) -> Any:
        while (quiet := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(quiet)
        if self._client.guard and self._guarded_at != self._losses:
            async with self._guarding:
                if self._guarded_at != (losses := self._losses):
                    await self._attempt(transport, self._client.guard)
                    self._guarded_at = losses
        started = time.monotonic()
        result = await self._attempt(transport, call)
        self._answers += 1
        return (result, time.monotonic() - started) if call.timed else result

    async def _attempt(self, transport: httpx.AsyncHTTPTransport, call: Call) -> Any:
        seconds = min(self._client.timeout, _QUICK_SECONDS) if call.quick else self._client.timeout
        request = self._endpoint.request(call.path, call.body and self._client.prepare(call.body))
        try:
            async with asyncio.timeout(seconds):
                response = await transport.handle_async_request(request)
                try:
                    await response.aread()
                finally:
                    await response.aclose()
        except TimeoutError:
            advice = "" if call.quick else ": raise timeout, or lower concurrency"
            cause = f"gave no answer within {seconds:g} seconds{advice}"
            raise _Setback(cause, most_retries=1 if call.quick else 2, maybe_done=True) from None
        except (httpx.RequestError, OSError) as error:
            self._losses += 1
            unreached = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            cause = "cannot be reached: check the URL and that it runs" if unreached else "dropped the connection"
            detail = self._brief(str(error)) or type(error).__name__
            most = 1 if call.quick and unreached else None
            raise _Setback(f"{cause} [{detail}]", most, maybe_done=not unreached) from None
        return self._result(call, response)

    def _result(self, call: Call, response: httpx.Response) -> Any:
        status, path = response.status_code, self._endpoint.path(call.path)
        if response.is_success:
            try:
                return call.read(_content(response))
            except (Garbled, ValueError, LookupError, TypeError, AttributeError) as error:
                detail = str(error) if isinstance(error, Garbled) else _reason(response)
                cause = f"gave an answer to {path} that cannot be used: {self._brief(detail)}"
                kind = NoOutput if isinstance(error, Failed) else BackendError
                raise _Setback(cause, 1 if call.quick else None, maybe_done=True, error=kind) from None
        if call.looped and status >= 500 and OLLAMA_LOOP in response.text:
            return call.read(call.looped)
        if status == 401 or (status == 403 and not call.optional):  # the body may quote a part of the key
            wrong = "refused the key" if self._endpoint.has_credentials else "wants a key"
            message = f"the server at {self._endpoint.address} {wrong} (HTTP {status})"
            raise KeyRefused(f"{message}: give it as api_key, or in {KEY_VARIABLE}")
        reason = "redirects are not followed" if response.is_redirect else self._brief(_reason(response))
        cause = f"answered {path} with HTTP {status}: {reason}"
        if status in (408, 429) or (status >= 500 and status != 501):
            self._losses += status in (502, 503)  # which is how a proxy reports a restart
            if (seconds := _retry_after(response)) > _LONGEST_RETRY_AFTER:
                wait = f"and asks to wait for {seconds:,.0f} seconds"
                raise BackendError(f"the server at {self._endpoint.address} {cause}, {wait}")
            self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)
            kind = NoOutput if _LLAMACPP_UNPARSED in reason else BackendError
            raise _Setback(cause, throttled=status == 429, maybe_done=status in _GATEWAY_TIMEOUTS, error=kind)
        refusal = Rejected(f"the server at {self._endpoint.address} {cause}", status, reason)
        if call.optional:
            return refusal
        raise refusal

    def _brief(self, text: str) -> str:
        text = " ".join(self._endpoint.redact(text).split())
        return "".join(filter(str.isprintable, text if len(text) <= 300 else f"{text[:300]}…"))


def _content(response: httpx.Response) -> Any:
    """The JSON of an answer. That of a stream is the list of its events."""
    kind = response.headers.get("Content-Type", "")
    if kind.startswith("application/x-ndjson"):
        return list(map(json.loads, response.content.splitlines()))
    if not kind.startswith("text/event-stream"):
        return response.json()
    events = (line[5:].strip() for line in response.content.splitlines() if line.startswith(b"data:"))
    return [json.loads(event) for event in events if event != b"[DONE]"]


def _reason(response: httpx.Response) -> str:
    with suppress(ValueError, AttributeError, IndexError):
        answer = response.json()
        answer = answer[0] if isinstance(answer, list) else answer  # as Gemini wraps it
        error = answer.get("error") or answer
        message = error if isinstance(error, str) else error.get("message") or error.get("detail")
        if isinstance(message, str):
            return message
    return response.text or response.reason_phrase


def _retry_after(response: httpx.Response) -> float:
    """The header is a number of seconds or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
