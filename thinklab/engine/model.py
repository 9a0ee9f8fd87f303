"""A loaded model: `generate` for users, sessions for sweeps."""

import html
import numbers
import secrets
import threading
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from thinklab.budgets.completion import Completion
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request, checked_seed, parse_request
from thinklab.chat.continuation import Continuation
from thinklab.chat.prompts import Chat
from thinklab.engine.engine import Engine
from thinklab.engine.sequence import Sequence
from thinklab.errors import BackendError, InputError, ThinklabWarning

UNOPENED = (
    "this model does not think here: neither its chat template nor the model opened a thinking block in {share} "
    "outputs. Under a thinking budget, rules that count from the first token (operator among them) still take such an "
    "output for thinking and close it, as their engines would; otherwise it is an ordinary reply."
)


class Model:
    """A model on the local generator. Make one with `load_model`."""

    def __init__(self, name: str, chat: Chat, engine: Engine, record: Mapping[str, Any]) -> None:
        self.name = name
        self.chat = chat
        self.backend = engine.backend.name
        self.recipe: dict[str, Any] = {}  # the arguments of `load_model` that make this model in another process
        self._engine: Engine | None = engine
        self._record = {
            "backend": self.backend,
            "dtype": engine.backend.dtype,
            "device": engine.backend.device,
            **record,
        }
        self._lock = threading.Lock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise BackendError(f"the model {self.name} was closed: load it again")
        return self._engine

    @property
    def acceptance_rate(self) -> float | None:
        """The share of drafted tokens that speculative decoding has accepted; None before the first draft."""
        counts = self.engine.counts
        return counts.accepted_drafts / counts.drafted_tokens if counts.drafted_tokens else None

    def generate(self, prompts: Any, *, seed: Any = None, **fields: Any) -> list[Completion]:
        """A completion for each prompt: a string (one user turn), a list of messages, or a list of token ids.

        Fields: `max_tokens` (or `max_completion_tokens`), `reasoning_max_tokens`, `response_max_tokens`, `rule`,
        `logits_processors_args`, `enable_thinking`, `chat_template_kwargs`, `stop`, and `temperature`, `top_k` and
        `top_p`, which default to the model's own. `seed` is one number for all prompts, or a list with one for each.
        """
        request = parse_request(fields, self.chat.sampling)
        prompts = as_batch(prompts)
        seeds = list(seed) if isinstance(seed, Iterable) and not isinstance(seed, str) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(f"seed lists {len(seeds)} seeds for {len(prompts)} prompts", "seed")
        sequences = [self.sequence(prompt, request, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        with self.exclusive() as engine:
            for sequence in sequences:
                engine.add(sequence)
            while engine.busy:
                engine.step()
        unopened = sum(sequence.trace.unopened for sequence in sequences)
        if unopened and (request.thinking is not None or request.response is not None):
            warnings.warn(UNOPENED.format(share=f"{unopened} of {len(sequences)}"), ThinklabWarning, stacklevel=2)
        return [sequence.trace.completion() for sequence in sequences]

    def sequence(self, prompt: Any, request: Request, seed: Any) -> Sequence:
        """A checked request, ready for the engine. Without a seed it gets a random one."""
        tokens = self.chat.prompt(prompt, request)
        seed = secrets.randbits(31) if seed is None else checked_seed(seed)
        return Sequence(tokens.ids, self.chat.policy(tokens, request), request.sampling, seed)

    @contextmanager
    def exclusive(self) -> Iterator[Engine]:
        """Lends the engine to one caller at a time, and leaves it idle however that caller ends."""
        with self._lock:
            engine = self.engine
            try:
                engine.fit_memory()
                yield engine
            except BaseException:
                engine.reset()
                raise
            if engine.busy or engine.backend.holds_much_memory():
                engine.reset()

    @contextmanager
    def session(self) -> Iterator["LocalSession"]:
        with self.exclusive() as engine:
            yield LocalSession(engine, self.chat)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **self._record}

    def close(self) -> None:
        """Frees the weights and the KV cache now, without waiting for the last reference to go."""
        with self._lock:
            self._engine = None

    def __repr__(self) -> str:
        return f"<Model {self.name}: {', '.join(f'{name} {value}' for name, value in self._facts().items())}>"

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">{}</td>'.format
        rows = "".join(f"<tr>{cell(name)}{cell(html.escape(value))}</tr>" for name, value in self._facts().items())
        title = html.escape(self._record.get("note") or self.name)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b></p><table>{rows}</table></div>'

    def _facts(self) -> dict[str, str]:
        record, markers, sampling = self._record, self.chat.markers, self.chat.sampling
        facts = {
            "architecture": f"{record['family']} with {record['parameters'] / 1e6:,.1f}M parameters",
            "back end": f"{self.backend} ({record['dtype']} on {record['device']})",
            "context": f"{self.chat.context:,} tokens",
            "closing marker": repr(markers.end.text) if markers else "none",
            "sampling": f"at temperature {sampling.temperature:g}" if sampling.temperature else "greedy",
        }
        if self._engine and self.acceptance_rate is not None:
            facts["drafts accepted"] = f"{self.acceptance_rate:.0%}"
        return facts


class LocalSession:
    """Continuations as plain requests. A fork's prefix is found in the KV cache, so it needs no call of its own."""

    def __init__(self, engine: Engine, chat: Chat) -> None:
        self._engine = engine
        self._chat = chat
        self._keys: dict[Sequence, Hashable] = {}
        self._preemptions_before = engine.scheduler.preemptions
        self._generated_before = engine.counts.generated_tokens

    @property
    def has_room(self) -> bool:
        scheduler = self._engine.scheduler
        return len(scheduler.waiting) + len(scheduler.running) < scheduler.capacity.rows

    @property
    def generated_tokens(self) -> int:
        return self._engine.counts.generated_tokens - self._generated_before

    def submit(self, key: Hashable, continuation: Continuation) -> None:
        chat, pauses = self._chat, continuation.pause_at_close
        policy = Policy(chat.vocabulary, chat.markers, chat.eos, continuation.max_tokens, thinks=pauses, opened=True)
        tokens = continuation.prompt + continuation.prefix
        sequence = Sequence(tokens, policy, continuation.sampling, continuation.seed, pause_at_close=pauses)
        self._keys[sequence] = key
        sequence.urgent = bool(continuation.prefix)  # forks run while their trunk is still cached
        self._engine.add(sequence)

    def poll(self) -> list[tuple[Any, list[int]]]:
        ended = [(self._keys.pop(s), s.trace.tokens) for s in self._engine.step() if s.finished]
        # The next step runs while the caller plans forks and grades. But where pages are scarce, those of a trunk that
        # has just ended would go to a waiting request before its forks could claim them.
        if not ended or self._engine.scheduler.preemptions == self._preemptions_before:
            self._engine.start()
        return ended


def as_batch(prompts: Any) -> list[Any]:
    """Lets one prompt stand for a batch of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of strings or of message lists, not {prompts!r}")
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Mapping | numbers.Integral) else prompts
