"""Sends answers over HTTP, and cancels one whose client has hung up."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from thinklab.server.answers import Answer
from thinklab.server.parsing import ParsedRequest
from thinklab.server.refusal import Refusal, shortened
from thinklab.server.text import ChatReader, Piece, Reader
from thinklab.server.worker import EngineThread, Submission, Update, log

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Any, status: int = 200) -> Response:
    # An error may quote a lone surrogate, and Python's escape for one is JSON's too.
    data = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
    return Response(data, status, media_type="application/json")


def error_response(refusal: Refusal) -> Response:
    response = json_response(refusal.body(), refusal.status)
    if refusal.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


class Generation(Response):
    """A response that is generated as it is sent."""

    def __init__(self, parsed: ParsedRequest, worker: EngineThread, model_name: str) -> None:
        super().__init__()
        self._parsed = parsed
        self._worker = worker
        self._answer = Answer(parsed, model_name)
        self._news: asyncio.Queue[Update | Refusal] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parsed, loop, started = self._parsed, asyncio.get_running_loop(), time.monotonic()

        def deliver(news: Update | Refusal) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._news.put_nowait, news)

        readers = [(ChatReader if parsed.is_chat else Reader)(sequence.trace) for sequence in parsed.sequences]
        job = Submission(parsed.sequences, readers, parsed.streams, deliver)
        watcher = asyncio.create_task(self._watch(receive))
        self._worker.submit(job)
        try:
            if parsed.streams:
                await self._stream(send)
            else:
                async for _ in self._updates():
                    pass
                await json_response(self._answer.whole())(scope, receive, send)
            usage = self._answer.usage()
            result = f"{usage['prompt_tokens']} prompt and {usage['completion_tokens']} completion tokens"
        except Refusal as refusal:
            result = str(refusal)
            if parsed.streams:
                await send(_events([refusal.body()], last=True))
            else:
                await error_response(refusal)(scope, receive, send)
        finally:
            watcher.cancel()
            if not self._answer.complete:
                self._worker.cancel(job)
        user = f" for {shortened(parsed.user)!r}" if parsed.user else ""
        user += f" as {shortened(parsed.request_id)!r}" if parsed.request_id else ""
        log.info("%s%s: %s after %.2f s", self._answer.id, user, result, time.monotonic() - started)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._news.put_nowait(Refusal(499, "the client hung up, so its request was cancelled"))

    async def _updates(self) -> AsyncIterator[Update]:
        while not self._answer.complete:
            news = await self._news.get()
            if isinstance(news, Refusal):
                raise news
            self._answer.take(news)
            yield news

    async def _stream(self, send: Send) -> None:
        parsed, answer = self._parsed, self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if parsed.is_chat:  # the role goes ahead of the first token
            empty = Piece("", "", [])
            await send(_events([answer.chunk(Update(i, empty, None)) for i in range(len(parsed.sequences))]))
        chunks, by_token = [], parsed.returns_ids or parsed.returns_logprobs
        async for update in self._updates():
            if update.outcome or update.piece.reasoning or update.piece.content or by_token:
                chunks.append(answer.chunk(update))
            if chunks and self._news.empty():  # all that is ready goes out in one write
                await send(_events(chunks))
                chunks = []
        await send(_events([*chunks, answer.usage_chunk()] if parsed.streams_usage else chunks, last=True))


def _events(bodies: list[dict[str, Any]], *, last: bool = False) -> dict[str, Any]:
    """Server-sent events, in ASCII because some clients also split lines at U+2028 and U+0085."""
    lines = [*map(json.dumps, bodies), *(["[DONE]"] if last else [])]
    data = "".join(f"data: {line}\n\n" for line in lines).encode()
    return {"type": "http.response.body", "body": data, "more_body": not last}
