"""`ChatModel`: each output is one chat request, and the server holds its budgets.

`chat_by_tokens` counts its answers with our tokenizer, and `chat_by_usage` takes the counts from the answers.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from thinklab.chat.template import checked_messages
from thinklab.core.call_formats import cut_at_foreign_call, read_calls
from thinklab.core.cell_request import CellRequest, Method
from thinklab.core.messages import as_sent
from thinklab.core.model import Output, RequestOutput
from thinklab.core.responses import FAILED, LENGTH
from thinklab.errors import BackendError, CellFault, InputError
from thinklab.models.base import ModelInput
from thinklab.models.prompts import Chat, is_token_ids
from thinklab.notes import Note, warn
from thinklab.remote.base import Connection
from thinklab.remote.diagnostics import SHORTEST_REPEAT, IgnoredLevel, IgnoredSeed, VariedOutput, is_random
from thinklab.remote.http import Client, NoOutput, Pool
from thinklab.remote.servers.base import Server
from thinklab.remote.servers.calls import Call, Rejected, ServedModel
from thinklab.rules.base import Rule
from thinklab.rules.request import Request

_MOST_FAILED_PROMPTS = 8  # in a row


class AnswerReader(ABC):
    """Makes outputs of the answers to one batch of requests, and notices a server that does not do as it is asked."""

    def __init__(self) -> None:
        self._seeds, self._levels = IgnoredSeed(), IgnoredLevel()
        self._warned_of: set[tuple[str, str]] = set()

    @abstractmethod
    def output(self, model_input: ModelInput, answer: Any, facts: dict[str, str]) -> tuple[Output, int]:
        """The output, and the tokens that the server generated for it. `facts` are the server's."""

    @abstractmethod
    def empty_output(self, model_input: ModelInput, finish_reason: str) -> Output: ...

    def fault(self, *, final: bool) -> CellFault | None:
        """Set if the server does not do what a cell asks. Until the `final` call, a later answer may clear it."""
        return None

    def finish(self) -> None:
        self._seeds.finish()
        self._levels.finish()

    def warn_once(self, code: str, text: str, subject: str = "") -> None:
        if (code, subject) not in self._warned_of:
            self._warned_of.add((code, subject))
            warn(Note(code, text))

    def observe_calls(self, request: Request, output: Output) -> None:
        """An unknown server may take a `tool_choice`, and do nothing with it."""
        choice = request.chat_fields.get("tool_choice")
        if choice == "required" or (isinstance(choice, dict) and "function" in choice):
            outcome = output.outcome()
            calls, text, broken = read_calls(outcome.reply)
            if outcome.finish_reason == "stop" and text and not (calls or broken):
                text = f"the server answered without a call, so it may ignore tool_choice={choice!r:.80}"
                self.warn_once("tool_choice_ignored", f"{text}. The rows show what it gives")

    def _unparsed(self, reply: str) -> str | None:
        """What to grade of a response in which the server read no call, if we would read one."""
        if graded := cut_at_foreign_call(reply, None):
            text = "the server returned a call as plain text. A client gets no call, so it is graded as a malformed one"
            self.warn_once("call_not_parsed", f"{text}. Start the server with this model's tool parser")
        return graded

    def _observe_repeats(self, model_input: ModelInput, text: Hashable, tokens: int, *, whole: bool) -> None:
        given, _, request, seed = model_input
        if request.level:
            rest = hash((repr(given), seed, request.response, *request.level))
            self._levels.observe(VariedOutput(rest, repr(request.level), text, tokens, whole))
        if is_random(request.sampling) and (request.thinking is None or request.thinking >= SHORTEST_REPEAT):
            rest = hash((repr(given), request.rule, request.thinking, request.response))
            self._seeds.observe(VariedOutput(rest, seed, text, tokens, whole))


class ChatModel(Connection):
    chat_only = True
    has_answered = False

    def __init__(self, client: Client, served: ServedModel, dialect: Server, chat: Chat | None) -> None:
        super().__init__(client, served, dialect, chat)
        self.default_rule = dialect.default_rule

    @abstractmethod
    def has_room_for(self, model_input: ModelInput) -> bool:
        """False where the limits leave not one token, which no server takes."""

    @abstractmethod
    def cell_of(self, model_input: ModelInput) -> CellRequest: ...

    @abstractmethod
    def cell_call(self, server: Server, cell: CellRequest, model_input: ModelInput) -> Call: ...

    @abstractmethod
    def answer_reader(self) -> AnswerReader: ...

    def advice_on(self, refusal: Rejected, server: Server, model_input: ModelInput) -> list[str]:
        return []

    def check_rule(self, rule: Rule) -> None:
        self.dialect.check_levels([rule.with_setting(setting).level for setting in rule.settings])

    def check_fields(self, request: Request) -> None:
        self.dialect.check_fields(request.own_fields)

    def _cell(self, request: Request, max_tokens: int, marker: str) -> CellRequest:
        given = request.template_arguments
        cell = request.rule.cell_request(request.thinking, request.response, max_tokens, marker, given)
        cell = replace(cell, level=request.levels, own_fields=request.own_fields)
        if cell.method is Method.BUDGET_FIELD and cell.thinking is None and not self.dialect.fields_for(cell.kind):
            cell = replace(cell, method=Method.PROMPT)  # an unlimited cell needs no field
        # A response budget that the server has no field for is held on its answer.
        return cell if self.dialect.takes_response_budget(cell) else replace(cell, response=None)

    def cell_requests(self) -> AbstractContextManager["_ChatRequests"]:
        return self.requests(for_cells=True)

    @contextmanager
    def requests(self, *, for_cells: bool = False) -> Iterator["_ChatRequests"]:
        reader = self.answer_reader()
        with Pool(self.client) as pool:
            try:
                yield _ChatRequests(pool, self, reader, for_cells=for_cells)
            finally:
                if pool.billed_again:
                    text = (
                        f"requests were sent again ({pool.billed_again:,} in all) after a timeout, a lost connection "
                        "or an unusable answer, and the service may bill each try."
                    )
                    warn(Note("billed_again", text, "To send none again, connect with retries=0"))
        reader.finish()
        if for_cells and (fault := reader.fault(final=True)):
            raise fault


class _ChatRequests:
    """Requests may be paid for, so none is wasted.

    Until one has been answered they go one at a time, so that a setting that is refused is refused just once. After a
    failure nothing more is sent, but those under way are awaited. A sweep (`for_cells`) goes on past a failed output.
    """

    def __init__(self, pool: Pool, model: ChatModel, reader: AnswerReader, *, for_cells: bool) -> None:
        self._pool, self._model, self._reader, self._for_cells = pool, model, reader, for_cells
        # A refusal may name a field for another reason, so the model adopts this only once it has got an answer.
        self._server = model.dialect
        self._waiting: deque[tuple[Hashable, ModelInput]] = deque()
        self._ended: list[RequestOutput] = []
        self._failure: Exception | None = None
        self._failed_prompts: set[str] = set()  # since the last answer

    @property
    def has_room(self) -> bool:
        return self._pool.has_room and not (self._waiting or self._ended or self._obstacle())

    def submit(self, key: Hashable, model_input: ModelInput) -> None:
        if is_token_ids(model_input.given):
            raise InputError("this server is used through chat alone, so a prompt cannot be token ids", "prompt")
        model_input = model_input._replace(given=as_sent(checked_messages(model_input.given)))
        if self._model.has_room_for(model_input):
            self._waiting.append((key, model_input))
            self._send()
        else:
            self._ended.append(RequestOutput(key, self._reader.empty_output(model_input, LENGTH), 0))

    def poll(self) -> list[RequestOutput]:
        if self._pool.pending and not self._ended:
            for (key, model_input, cell, body), answer in self._pool.poll():
                try:
                    self._take(key, model_input, cell, body, answer)
                except Exception as failure:
                    self._failure = self._failure or failure
        self._send()
        ended, self._ended = self._ended, []
        # Outputs that do not think arrive first, so a fault counts only if it outlasts the requests under way.
        if not ended and not self._pool.pending and (obstacle := self._obstacle()):
            raise obstacle
        return ended

    def _obstacle(self) -> Exception | None:
        return self._failure or (self._reader.fault(final=False) if self._for_cells else None)

    def _send(self) -> None:
        while self._waiting and self._pool.has_room and not self._obstacle():
            if self._pool.pending and not self._model.has_answered:
                return
            key, model_input = self._waiting.popleft()
            cell = self._model.cell_of(model_input)
            call = self._call(cell, model_input)
            self._pool.submit((key, model_input, cell, call.body), call)

    def _call(self, cell: CellRequest, model_input: ModelInput) -> Call:
        call = self._model.cell_call(self._server, cell, model_input)
        return call._replace(returns=(Exception,) if call.billed else (Rejected, NoOutput))

    def _take(self, key: Hashable, model_input: ModelInput, cell: CellRequest, body: Any, answer: Any) -> None:
        if isinstance(answer, Rejected):
            self._server = self._server.adapted_to(answer)
            if self._call(cell, model_input).body == body:
                advice = self._model.advice_on(answer, self._server, model_input)
                raise BackendError(". ".join([str(answer).rstrip("."), *advice]))
            self._waiting.appendleft((key, model_input))
        elif isinstance(answer, NoOutput) and self._for_cells:
            self._failed_prompts.add(repr(model_input.given))
            if len(self._failed_prompts) >= _MOST_FAILED_PROMPTS:
                raise answer
            remedy = "Such rows are left ungraded, and the same call asks for them again"
            self._reader.warn_once("no_output", f"{answer}. {remedy}")
            self._ended.append(RequestOutput(key, self._reader.empty_output(model_input, FAILED), 0))
        elif isinstance(answer, Exception):
            raise answer
        else:
            self._model.dialect, self._model.has_answered = self._server, True
            self._failed_prompts.clear()
            self._ended.append(RequestOutput(key, *self._reader.output(model_input, answer, self._server.facts(cell))))
            self._reader.observe_calls(model_input.request, self._ended[-1].trace)
