"""Whole requests to a server: held to their budgets by the client, or by the server itself."""

from collections.abc import Hashable
from dataclasses import dataclass

from thinklab.budgets.scores import Score, write_scores
from thinklab.budgets.trace import Trace
from thinklab.chat.continuation import Continuation
from thinklab.chat.model import Answered, Ask
from thinklab.chat.probing import Attempt, Exiting
from thinklab.chat.template import checked_messages
from thinklab.errors import InputError
from thinklab.remote.chat_route import ChatRoute
from thinklab.remote.client import Pool
from thinklab.remote.observed import Observer
from thinklab.remote.session import RemoteSession


@dataclass(eq=False)
class _Output:
    key: Hashable
    ask: Ask
    trace: Trace
    exiting: Exiting | None
    generated_tokens: int = 0
    attempt: Attempt | None = None  # the probe under way
    scores: list[Score] | None = None  # of the tokens under way

    def take(self, tokens: list[int]) -> None:
        trace = self.trace
        if self.exiting and self.attempt:
            if probe := self.attempt.take(tokens):
                self.exiting.take(probe)
                self.attempt = None
            return
        if trace.scores is not None:
            write_scores(trace.scores, len(trace.tokens), self.scores or ())
        trace.take(tokens)


class HeldByClient:
    """The server only ever samples: each output is asked for as far as its rule can next change a token."""

    def __init__(self, session: RemoteSession) -> None:
        self._session = session
        self._ended: list[Answered] = []

    @property
    def has_room(self) -> bool:
        return self._session.has_room

    def submit(self, key: Hashable, ask: Ask) -> None:
        chat = self._session.chat
        trace = Trace(chat.policy(ask.prompt, ask.request))
        self._advance(_Output(key, ask, trace, Exiting.of(chat, ask.prompt, ask.request, trace)))

    def poll(self) -> list[Answered]:
        for output, tokens in () if self._ended else self._session.poll():
            output.generated_tokens += len(tokens)
            output.take(tokens)
            self._advance(output)
        ended, self._ended = self._ended, []
        return ended

    def _advance(self, output: _Output) -> None:
        trace, (_, prompt, request, seed) = output.trace, output.ask
        if trace.finish:
            self._ended.append(Answered(output.key, trace, output.generated_tokens))
            return
        exiting, end = output.exiting, trace.horizon()
        if exiting and exiting.due:
            output.attempt = output.attempt or Attempt(exiting.prober, len(trace.tokens))
            self._session.submit(output, output.attempt.continuation(prompt, seed))
            return
        wanted = min(end, (exiting and exiting.stop) or end) - len(trace.tokens)
        pause = not trace.close and (request.response is not None or len(trace.forks) < trace.policy.waits)
        output.scores = [] if request.logprobs else None
        asked = Continuation(prompt.ids, list(trace.tokens), wanted, request.sampling, seed, pause, (), output.scores)
        self._session.submit(output, asked)


class HeldByServer:
    """One chat request for each output, with the budgets in the server's own fields."""

    def __init__(self, pool: Pool, route: ChatRoute) -> None:
        self._pool, self._route, self.observer = pool, route, Observer(route)

    @property
    def has_room(self) -> bool:
        return self._pool.has_room

    def submit(self, key: Hashable, ask: Ask) -> None:
        if not isinstance(ask.given, str) and hasattr(ask.given[0], "__index__"):
            raise InputError("this server is used through chat alone, so a prompt cannot be token ids", "prompt")
        self._pool.submit((key, ask), self._route.budgeted(checked_messages(ask.given), *ask[1:]))

    def poll(self) -> list[Answered]:
        ended = []
        for (key, ask), answer in self._pool.poll():
            trace = self.observer.trace(ask, answer)
            ended.append(Answered(key, trace, answer.usage.get("completion_tokens") or len(trace.tokens)))
        return ended
