"""`TokenModel`: the server continues token ids, and thinklab holds every budget.

The server's prefix cache shares a trunk among its forks.
"""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from thinklab.chat.markers import Marker, PromptState, first_index
from thinklab.core.fields import Json
from thinklab.core.model import RequestOutput
from thinklab.core.sampling import UNSCORED, Sampling, Score, write_scores
from thinklab.errors import BackendError, InputError
from thinklab.models.base import Continuation, Continuer, ModelInput
from thinklab.models.probing import ExitTracker, ProbeAttempt
from thinklab.models.prompts import Chat, Prompt
from thinklab.remote.base import Connection
from thinklab.remote.capabilities import LOGPROB_TEXT, LOGPROB_TOKENS, ScoredTokens, closes_at
from thinklab.remote.diagnostics import FreeThinking, HiddenBudget, IgnoredSeed, VariedOutput, is_random
from thinklab.remote.http import Client, Pool
from thinklab.remote.responses import checked_ids
from thinklab.remote.servers.base import Server
from thinklab.remote.servers.calls import Call, Garbled, Rejected, ServedModel, TokenRoute
from thinklab.remote.servers.sampler import PRESENCE, REPETITION
from thinklab.rules.policy import LogitBias, ramp_share
from thinklab.rules.request import Request
from thinklab.rules.trace import Trace

LONGEST_STRETCH, SHORTEST_STRETCH = 1024, 16  # tokens
_SLOW_SECONDS = 40.0
_FEWEST = 8  # tokens to ask for at once under a logit_bias
_LARGEST_BIAS = 100.0  # that servers take
_PROMPT_END = 32  # tokens that show whether a prompt ends in a closed block


class TokenModel(Connection, Continuer):
    chat: Chat

    def __init__(self, client: Client, served: ServedModel, dialect: Server, chat: Chat, route: TokenRoute) -> None:
        super().__init__(client, served, dialect, chat)
        self.route = route
        if dialect.budgets:
            self.default_rule = dialect.default_rule

    @contextmanager
    def session(self) -> Iterator["TokenSession"]:
        with Pool(self.client) as pool:
            session = TokenSession(pool, self)
            yield session
        session.finish()

    @contextmanager
    def requests(self) -> Iterator["_TokenRequests"]:
        with self.session() as session:
            yield _TokenRequests(session)

    def check_request(self, request: Request) -> None:
        if request.rule.injects and request.limits_thinking:
            self.penalties.check_forks(request.sampling)
        super().check_request(request)
        if request.rule.biases_logits and request.limits_thinking:
            self._check_bias(request)

    def _check_bias(self, request: Request) -> None:
        server, policy = self.dialect, self.chat.policy(Prompt([], PromptState()), request)
        if policy.bias is None:
            return
        needs = f"the rule {request.rule.label} needs a logit_bias"
        if (most := server.sampler.most_biases) and len(policy.bias.values) > most:
            raise InputError(f"{needs} for more than the {most:,} tokens that {server.title} takes", "rule")
        if not self.penalties.takes_bias:
            raise InputError(f"{needs}, which {server.title} does not apply. Use a local model, or vLLM", "rule")
        if request.logprobs and (self._logprob_support.processed or server.penalises_logprobs):
            message = f"{needs}, after which the log-probabilities of {server.title} are not the model's own"
            raise InputError(f"{message}. Leave out logprobs=True", "logprobs")

    @cached_property
    def penalties(self) -> "ForkPenalties":
        return ForkPenalties(self.dialect, self._applies_bias)

    def _sampling_differences(self, sampling: Sampling) -> list[str]:
        return self.penalties.differences(sampling)

    def _applies_bias(self) -> bool:
        """Whether a logit_bias can force a token that the model would not choose."""
        forced = self.chat.vocabulary.encode("Z")[-1]
        sampling = self.dialect.sampler.all_fields(Sampling(), 0) | {"logit_bias": {str(forced): 100.0}}
        body = self.continuation_body(self.chat.vocabulary.encode("1, 2, 3,"), 2, sampling)
        output = self.client.fetch(Call(self.route.path, body, self.route.read).optional())
        return not isinstance(output, Rejected) and set(output.tokens or ()) == {forced}

    def _short_output(self, sampling: Sampling, scored: bool) -> ScoredTokens:
        def read(answer: Any) -> ScoredTokens:
            output = self.route.read(answer)
            tokens = checked_ids(output.tokens, self.chat)
            return list(zip(tokens, self.route.scores(output, self.chat.vocabulary) or [], strict=False))

        ids = self.chat.vocabulary.encode(LOGPROB_TEXT)
        body = self.continuation_body(ids, LOGPROB_TOKENS, self.dialect.sampler.all_fields(sampling, 0))
        return self.client.fetch(Call(self.route.path, body | (self.route.logprob_fields if scored else {}), read))

    def continuation_body(self, ids: list[int], max_tokens: int, sampling: Json, pause: Marker | None = None) -> Json:
        body = self.route.body(ids, max_tokens, sampling, pause)
        return {"model": self.served.id, **self.dialect.lifted_completion(body)}

    def _caveats(self) -> list[str]:
        return [*super()._caveats(), self.route.caveat]


class StretchLength:
    """How many tokens to ask for at once. A server shows none before a request ends, so a kill loses all of those.

    It stays at its longest on a fast server: each request has its own seed, so other lengths give other samples.
    """

    def __init__(self) -> None:
        self.tokens = LONGEST_STRETCH

    def observe(self, tokens: int, seconds: float) -> None:
        """Takes an answer's length, and how long the server took over it."""
        if tokens < self.tokens / 8:  # the time of a short one is mostly that of its prompt, or of a queue
            return
        if seconds > _SLOW_SECONDS / 4:
            while self.tokens > SHORTEST_STRETCH and seconds / tokens * self.tokens > _SLOW_SECONDS:
                self.tokens //= 2
        elif tokens >= self.tokens:
            self.tokens = min(2 * self.tokens, LONGEST_STRETCH)


def fork_seed(seed: int, prefix: Sequence[int]) -> int:
    """With its trunk's seed, a request that restarts the random stream would repeat the trunk's first draws."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, prefix]).encode()).digest()[:4], "big") >> 1


class TokenSession:
    """A `Session` on a server."""

    shows_tokens = False

    def __init__(self, pool: Pool, model: TokenModel) -> None:
        self.chat, self.generated_tokens = model.chat, 0
        self._pool, self._model = pool, model
        self._route, self._penalties = model.route, model.penalties
        self._stretch = StretchLength()
        marker = model.chat.markers.end if model.chat.markers else None
        self._pause = marker if model.dialect.can_pause and marker and marker.id is not None else None
        self._seeds = IgnoredSeed()
        self._closes = HiddenBudget(partial(closes_at, model))

    @property
    def has_room(self) -> bool:
        return self._pool.has_room

    def submit(self, key: Hashable, continuation: Continuation) -> None:
        """Requests at most one stretch of the continuation. The caller submits the rest once that has come."""
        route, sampler, prefix = self._route, self._model.dialect.sampler, continuation.prefix
        correction = self._penalties.correction(continuation)
        if continuation.bias:
            correction = correction.with_bias(continuation.bias, len(prefix))
        can_split = bool(prefix) or self._penalties.splits_freely(continuation.sampling)
        limits = continuation.max_tokens, self._stretch.tokens if can_split else None, correction.max_tokens
        continuation = replace(continuation, max_tokens=min(filter(None, limits)))
        scored = continuation.scores is not None and self._model.gives_logprobs()  # a probe can do without
        wants_pause = continuation.pause_at_close or continuation.bias
        pauses = wants_pause and can_split and not (scored and route.skips_entries)
        pause = self._pause if pauses else None

        seed = fork_seed(continuation.seed, prefix) if prefix and not sampler.keeps_seed else continuation.seed
        sampling = sampler.all_fields(continuation.sampling, seed) | correction.fields
        max_tokens = continuation.max_tokens + route.spare_tokens
        body = self._model.continuation_body(continuation.prompt + prefix, max_tokens, sampling, pause)
        if scored:
            body |= route.logprob_fields
        read = partial(self._read, max_tokens, pause, correction, scored)
        self._pool.submit((key, continuation, correction), Call(route.path, body, read, timed=True))

    def poll(self) -> list[tuple[Any, list[int]]]:
        ended = []
        for (key, continuation, correction), (output, seconds) in self._pool.poll():
            if output is None:  # the server does not say which token stopped it, so go on without pauses
                self._pause = None
                self.submit(key, continuation)
                continue
            tokens, scores = output
            self.generated_tokens += len(tokens)
            if continuation.bias:
                tokens = tokens[: continuation.bias.kept(self.chat.markers, continuation.prefix, tokens)]
            if scores is not None:
                continuation.scores[:] = scores[: len(tokens)]
            ended.append((key, tokens))
            if not correction.max_tokens:  # else it was cut where the bias changed, and its length tells nothing
                self._stretch.observe(len(tokens), seconds)
                if not continuation.bias:  # which may well make all outputs close alike
                    self._observe(continuation, tokens)
        return ended

    def under_way(self) -> list[tuple[Any, list[int]]]:
        """A server shows no tokens before a request ends."""
        return []

    def finish(self) -> None:
        self._seeds.finish()
        self._closes.finish()

    def _observe(self, continuation: Continuation, tokens: list[int]) -> None:
        chat, prompt, max_tokens = self.chat, hash(tuple(continuation.prompt)), continuation.max_tokens
        stopped = tokens[-1] in chat.eos
        if chat.markers and not chat.markers.end.find(continuation.prefix):
            is_off = chat.markers.prompt_state(continuation.prompt[-_PROMPT_END:], chat.vocabulary).closed
            close = chat.markers.end.find(tokens)
            if not is_off and (close or not stopped):
                self._closes.observe(FreeThinking(prompt, close[0] if close else len(tokens), max_tokens, bool(close)))
        if not continuation.prefix and is_random(continuation.sampling):
            output = VariedOutput((prompt, max_tokens), continuation.seed, tuple(tokens), len(tokens), stopped)
            self._seeds.observe(output)

    def _read(
        self, max_tokens: int, pause: Marker | None, correction: "Correction", scored: bool, answer: Any
    ) -> tuple[list[int], list[Score] | None] | None:
        """The new tokens, with the stop token last. None if that may have been either EOS or the `pause` marker."""
        output, chat = self._route.read(answer), self.chat
        tokens = checked_ids(output.tokens, chat)
        if (eos := first_index(tokens, chat.eos)) is not None:
            tokens = tokens[: eos + 1]
        elif output.stopped and type(output.stop_id) is int:
            tokens = tokens if tokens[-1:] == [output.stop_id] else [*tokens, output.stop_id]
        elif output.stopped and not (tokens and self._may_have_stopped(tokens[-1], pause)):
            if pause:
                return None
            tokens = [*tokens, chat.eos[0]]
        if not tokens:
            raise Garbled("it holds no token, although the context has room")
        tokens = correction.kept(tokens[:max_tokens])
        if not scored:
            return tokens, None
        scores = self._route.scores(output, chat.vocabulary)
        if scores is None:
            raise Garbled(f"it has {len(output.entries):,} log-probabilities for {len(output.tokens or ()):,} tokens")
        return tokens, [*scores, UNSCORED][: len(tokens)]

    def _may_have_stopped(self, token: int, pause: Marker | None) -> bool:
        """A server can know more end tokens than the model's files. The output then goes on, as it would locally."""
        if self.chat.markers and token == self.chat.markers.end.id:
            return pause is not None
        return token in self.chat.vocabulary.added


@dataclass(eq=False)
class _GrowingOutput:
    key: Hashable
    model_input: ModelInput
    trace: Trace
    exit_tracker: ExitTracker | None
    generated_tokens: int = 0
    probe: ProbeAttempt | None = None  # the one under way
    scores: list[Score] | None = None  # of the tokens under way

    def take(self, tokens: list[int]) -> None:
        self.generated_tokens += len(tokens)
        if self.exit_tracker and self.probe:
            if finished_probe := self.probe.take(tokens):
                self.exit_tracker.take(finished_probe)
                self.probe = None
            return
        if self.trace.scores is not None:
            write_scores(self.trace.scores, len(self.trace.tokens), self.scores or ())
        self.trace.take(tokens)

    def next_continuation(self) -> Continuation:
        """The next probe if one is due, or else the output up to where its rule may next change a token."""
        trace, tracker, (_, prompt, request, seed) = self.trace, self.exit_tracker, self.model_input
        if tracker and tracker.due:
            self.probe = self.probe or ProbeAttempt(tracker.prober, len(trace.tokens))
            return self.probe.continuation(prompt, seed)
        end = min(trace.horizon(), tracker.stop) if tracker and tracker.stop else trace.horizon()
        end = next(iter(trace.early_forks()), end)
        self.scores = [] if request.logprobs else None
        return Continuation(
            prompt=prompt.ids,
            prefix=list(trace.tokens),
            max_tokens=end - len(trace.tokens),
            sampling=request.sampling,
            seed=seed,
            pause_at_close=not trace.close and (request.response is not None or len(trace.forks) < trace.policy.waits),
            scores=self.scores,
            bias=trace.bias,
        )


class _TokenRequests:
    """Whole requests, each made of continuations in which the server only samples."""

    def __init__(self, session: TokenSession) -> None:
        self._session = session
        self._ended: list[RequestOutput] = []

    @property
    def has_room(self) -> bool:
        return self._session.has_room

    def submit(self, key: Hashable, model_input: ModelInput) -> None:
        chat, (_, prompt, request, _) = self._session.chat, model_input
        trace = Trace(chat.policy(prompt, request))
        self._advance(_GrowingOutput(key, model_input, trace, ExitTracker.of(chat, prompt, request, trace)))

    def poll(self) -> list[RequestOutput]:
        if not self._ended:
            for output, tokens in self._session.poll():
                output.take(tokens)
                self._advance(output)
        ended, self._ended = self._ended, []
        return ended

    def _advance(self, output: _GrowingOutput) -> None:
        if output.trace.finish:
            self._ended.append(RequestOutput(output.key, output.trace, output.generated_tokens))
        else:
            self._session.submit(output, output.next_continuation())


class Correction(NamedTuple):
    """Sampling fields that make up for a prefix's penalty, and for how many tokens they stay right."""

    fields: Json
    ends: Callable[[int], bool] = lambda token: False  # nothing after such a token was drawn with the right bias
    max_tokens: int | None = None  # more would probably be thrown away

    def with_bias(self, bias: LogitBias, length: int) -> "Correction":
        """With a rule's bias too, for an output of this length. A ramp changes with each token, so it gets just one."""
        elapsed, values = length - bias.start, dict(self.fields.get("logit_bias", {}))
        for token, value in bias.values:
            total = values.get(str(token), 0) + float(np.float32(value) * ramp_share(elapsed, bias.ramp))
            values[str(token)] = min(max(total, -_LARGEST_BIAS), _LARGEST_BIAS)
        most = 1 if elapsed < bias.ramp else self.max_tokens
        return Correction(self.fields | {"logit_bias": values}, self.ends, most)

    def kept(self, tokens: list[int]) -> list[int]:
        for place, token in enumerate(tokens):
            if self.ends(token):
                return tokens[: place + 1]
        return tokens


@dataclass
class ForkPenalties:
    """Makes a server penalise a continuation as if it had generated the prefix itself.

    A fork sends its prefix inside the prompt. Most servers then leave it out of the presence penalty, and llama.cpp
    counts the whole prompt. A `logit_bias` makes up the difference, but only until the model draws a token that changes
    it. The answer is kept as far as that token, and the rest is asked for again.
    """

    server: Server
    try_bias: Callable[[], bool]  # asks the server whether it applies a logit_bias

    def correction(self, continuation: Continuation) -> Correction:
        sampling, prefix, server = continuation.sampling, continuation.prefix, self.server
        if prefix:
            self.check_forks(sampling)
        penalty, output = sampling.presence_penalty, set(prefix)
        if penalty and server.sampler.prefix_field:
            return Correction({server.sampler.prefix_field: len(prefix)})
        if not self._corrects(sampling):
            return Correction({})
        if PRESENCE in server.sampler.counts_prompt:
            spared = set(continuation.prompt) - output
            return _biased({}, dict.fromkeys(spared, penalty), spared.__contains__, prefix, set(continuation.prompt))
        if not prefix:
            return Correction({})
        if server.sampler.most_biases and len(output) > server.sampler.most_biases:
            raise BackendError(
                f"{PRESENCE} goes to {server.title} as a logit_bias after a cut, and that takes at most "
                f"{server.sampler.most_biases:,} tokens, but an output has {len(output):,} different ones. Use smaller "
                "budgets, or connect with chat_only=True (--chat-only), which makes each cell one direct request"
            )
        # With the server's own penalty on, a token of the prefix would get it twice once it is drawn again.
        return _biased({PRESENCE: 0.0}, dict.fromkeys(output, -penalty), lambda t: t not in output, prefix, output)

    def splits_freely(self, sampling: Sampling) -> bool:
        """Whether it costs nothing to ask for an output in stretches, rather than whole."""
        return self.server.sampler.prefix_field is not None or not self._lost_with_prefix(sampling)

    def check_forks(self, sampling: Sampling) -> None:
        """Refuses a penalty that a request with a prefix would not apply as one without does."""
        server, lost = self.server, self._lost_with_prefix(sampling)
        if not lost or server.sampler.prefix_field or self._corrects(sampling):
            return
        if REPETITION in sampling.extras:
            why = f"no logit_bias can make up for that if {REPETITION} is on"
        else:
            why = "it applies no logit_bias that could make up for that"
        raise InputError(
            f"{server.title} counts only a request's own output for {lost[0]}, so after a cut it would forget the "
            f"thinking, and {why}. Connect with chat_only=True (--chat-only), which makes each cell one direct "
            "request. direct=True is not enough here, since it too sends the thinking back after a cut",
            lost[0],
        )

    def differences(self, sampling: Sampling) -> list[str]:
        """How the server's sampling still differs from a local model's after the correction."""
        differences = self.server.sampler.differences(sampling)
        return [text for option, text in differences.items() if option != PRESENCE or not self._corrects(sampling)]

    def _lost_with_prefix(self, sampling: Sampling) -> list[str]:
        names = (name for name in (REPETITION, PRESENCE) if name in sampling.extras)
        return [name for name in names if name not in self.server.sampler.counts_prompt]

    def _corrects(self, sampling: Sampling) -> bool:
        """Servers add a bias before the repetition penalty, which would then scale it."""
        return PRESENCE in sampling.extras and REPETITION not in sampling.extras and self.takes_bias

    @cached_property
    def takes_bias(self) -> bool:
        return self.try_bias()


def _biased(
    fields: Json, bias: dict[int, float], ends: Callable[[int], bool], prefix: list[int], unsettled: set[int]
) -> Correction:
    """Each first use of an `unsettled` token changes the bias, so ask only for as many tokens as the last two took."""
    firsts = sorted({token: at for at, token in reversed(list(enumerate(prefix))) if token in unsettled}.values())
    span = len(prefix) - (firsts[-2] if len(firsts) > 1 else 0)
    return Correction(fields | {"logit_bias": {str(t): value for t, value in bias.items()}}, ends, max(span, _FEWEST))
