"""Whole requests to a server: held to their budgets by the client, or by the server itself."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass

from thinklab.budgets.scores import Score, write_scores
from thinklab.budgets.services import FAILED, FILTERED
from thinklab.budgets.trace import Trace
from thinklab.chat.continuation import Continuation
from thinklab.chat.model import Answered, Ask
from thinklab.chat.probing import Attempt, Exiting
from thinklab.chat.prompts import Chat
from thinklab.chat.template import checked_messages
from thinklab.errors import InputError, ThinklabWarning
from thinklab.remote.chat_route import ChatRoute
from thinklab.remote.client import NoOutput, Pool
from thinklab.remote.closes import CloseWatch
from thinklab.remote.observed import Observer
from thinklab.remote.session import RemoteSession

_MOST_LOST_PROMPTS = 8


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


class Losses:
    """Lets a sweep go on past an output that failed on each try, unless they all do."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._warned = chat, False
        self.in_a_row: set[str] = set()  # their prompts

    def trace(self, ask: Ask, error: NoOutput) -> Trace:
        self.in_a_row.add(repr(ask.given))
        if len(self.in_a_row) >= _MOST_LOST_PROMPTS:
            raise error
        if not self._warned:
            self._warned = True
            message = f"{error}. Such rows are left ungraded, and the same call asks for them again"
            warnings.warn(message, ThinklabWarning, stacklevel=2)
        trace = Trace(self._chat.policy(ask.prompt, ask.request))
        trace.finish, trace.scores = FAILED, [] if ask.request.logprobs else None
        return trace


class HeldByServer:
    """One chat request for each output, with the budgets in the server's own fields."""

    def __init__(self, pool: Pool, route: ChatRoute, closes: CloseWatch, *, for_cells: bool) -> None:
        self._pool, self._route, self.observer = pool, route, Observer(route, closes)
        self._for_cells, self._losses = for_cells, Losses(route.chat)

    @property
    def has_room(self) -> bool:
        return self._pool.has_room

    def submit(self, key: Hashable, ask: Ask) -> None:
        if not isinstance(ask.given, str) and hasattr(ask.given[0], "__index__"):
            raise InputError("this server is used through chat alone, so a prompt cannot be token ids", "prompt")
        call = self._route.budgeted(checked_messages(ask.given), *ask[1:])
        self._pool.submit((key, ask), call._replace(may_fail=self._for_cells))

    def poll(self) -> list[Answered]:
        ended = []
        for (key, ask), answer in self._pool.poll():
            if isinstance(answer, NoOutput):
                ended.append(Answered(key, self._losses.trace(ask, answer), 0))
                continue
            self._losses.in_a_row.clear()
            trace = self.observer.trace(ask, answer)
            if answer.filtered:
                trace.finish = FILTERED
            ended.append(Answered(key, trace, answer.usage.get("completion_tokens") or len(trace.tokens)))
        return ended
