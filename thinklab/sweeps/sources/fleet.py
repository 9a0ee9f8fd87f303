"""Generation on Ray workers. The driver hands them problems as they have room, and replaces dead ones."""

import math
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, Self

from thinklab.engine.loading import load_model, portable_recipe
from thinklab.engine.model import Model
from thinklab.engine.origin import Origin
from thinklab.errors import BackendError, InputError, ThinklabError
from thinklab.models.loading import settled
from thinklab.models.prompts import Chat
from thinklab.notes import Note, collected, warn
from thinklab.runs.record import Key, Record, add_stretch
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, ModelSource, Source, SourceUpdate
from thinklab.sweeps.sources.cluster import ray_cluster, share_of

_TURN_SECONDS = 0.5
MOST_DEATHS = 3
_TURNS_AHEAD = 2  # so that a worker goes on while the driver grades and saves
_HELD_BATCHES = 1.5  # a full batch, and what replaces those that end before the next turn
_PATIENCE_SECONDS = 120.0  # that a worker may take to load, before the others get its share of the last jobs


class LoadedModel(NamedTuple):
    """What the driver needs to know of a worker's model."""

    record: dict[str, Any]
    identity: dict[str, Any]
    context: int
    rows: int  # of a batch
    notes: list[str]  # the warnings that loading it gave
    guessed: bool  # these two are its chat's, after a look at its output
    doubt: str


def identity_of(record: dict[str, Any], chat: Chat) -> dict[str, Any]:
    """What must be the same in all processes for their rows to belong together."""
    described = {name: value for name, value in chat.describe().items() if name != "context"}
    return {"weights": record["fingerprint"], "dtype": record["dtype"], "template": chat.template.source, **described}


class RayWorker:
    """A model in a process of its own, which generates in short turns and writes nothing."""

    def load(self, recipe: dict[str, Any], threads: int) -> LoadedModel:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        with collected() as notes:
            self._model = model = load_model(**recipe)
        self._rows = model.engine.rows
        self._waiting: deque[Job] = deque()
        self._held = ExitStack()  # the session lasts until the next plan
        record, chat = model.describe(), model.chat
        return LoadedModel(record, identity_of(record, chat), chat.context, self._rows, notes, chat.guessed, chat.doubt)

    def begin(self, source: Callable[[Model], ModelSource[Any]], plan: Plan) -> None:
        """The plan has the run's context, so that a worker with more memory cuts an output where the others do."""
        self._held.close()
        self._runner = self._held.enter_context(source(self._model).runner(plan))

    def turn(self, jobs: list[Job]) -> SourceUpdate:
        """Takes more jobs and works on. The turn ends early once enough has finished to need replacing."""
        waiting = self._waiting
        waiting += jobs
        records: list[Record] = []
        stretches: list[Record] = []
        tokens, end = 0, time.monotonic() + _TURN_SECONDS
        while time.monotonic() < end and len(records) <= self._rows // 4:
            if (step := self._runner.step(lambda: waiting.popleft() if waiting else None)) is None:
                break
            records += step.records
            stretches += step.stretches
            tokens += step.generated_tokens
        return SourceUpdate(records, tokens, stretches)


@dataclass
class _Slot:
    """A worker's place, which outlives its process."""

    actor: Any
    calls: deque[Any]  # unanswered, in the order in which the worker takes them
    deaths: int = 0  # since a worker in this place last finished a sample
    started: float = field(default_factory=time.monotonic)
    loaded: LoadedModel | None = None
    begun: bool = False
    held: dict[Key, Job] = field(default_factory=dict)

    @property
    def is_expected(self) -> bool:
        """Whether work should be kept for it: it is ready, or has not been loading for long."""
        return self.loaded is not None or time.monotonic() - self.started < _PATIENCE_SECONDS


class Fleet(Source):
    """`count` workers with the same model (a loaded one, or the arguments of `load_model`), each running `source`.

    From arguments, the driver loads no weights: it takes the model's description from the first worker that is ready.
    """

    chat: Chat

    def __init__(self, model: Model | Mapping[str, Any], count: int, source: type[ModelSource[Any]]) -> None:
        self._model, self._count, self._source = model, count, source
        self.shares_trunks = source.shares_trunks
        self._stack = ExitStack()
        self._slots: list[_Slot] = []
        self._queue: deque[list[Job]] = deque()  # a problem's samples stay together
        self._losses: Counter[Key] = Counter()
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        try:
            if isinstance(self._model, Model):  # Ray starts only once there is something to generate
                self._recipe = _recipe_of(self._model)
                self.chat, self._record = self._model.chat, self._model.describe()
            else:
                self._describe_by_worker(self._model)
        except BaseException:
            self._stack.close()
            raise
        self.name, self._identity = self._record["name"], identity_of(self._record, self.chat)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def describe(self) -> dict[str, Any]:
        return self._source.recorded(self._record) | {"workers": self._count}

    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[SourceUpdate, None, None]:
        self._start()
        for slot in self._slots:  # a sweep may have several plans, as when references come first
            slot.begun = False
        problems = (list(samples) for _, samples in groupby(jobs, lambda job: job.problem.id))
        while True:
            self._hand_out(plan, problems)
            if not self._queue and not any(slot.held for slot in self._slots):
                return
            yield from self._collect() or [SourceUpdate([])]

    def _describe_by_worker(self, arguments: Mapping[str, Any]) -> None:
        with collected():  # the worker will give the same warnings
            origin = Origin.find(arguments["source"], arguments.get("revision"), arguments.get("adapter"))
        self._recipe = portable_recipe(arguments) | {"revision": origin.named.revision}
        if ":" in str(arguments.get("device")):
            raise InputError("Ray gives each worker its GPU: choose them with CUDA_VISIBLE_DEVICES", "device")
        self._start()
        while not (loaded := next((slot.loaded for slot in self._slots if slot.loaded), None)):
            self._collect()
        with collected():  # the worker has given the same warnings
            self.chat = origin.load_chat(loaded.context, self._recipe)
        if self.chat.guessed and not loaded.guessed:
            self.chat = settled(self.chat, loaded.identity["think_start"], loaded.identity["think_end"])
        if self.chat.markers and (padding := loaded.identity.get("own_padding")):
            self.chat = replace(self.chat, markers=self.chat.markers.closed_with(tuple(padding), self.chat.vocabulary))
        self.chat = replace(self.chat, doubt=loaded.doubt)
        self._record = loaded.record

    def _start(self) -> None:
        if self._slots:
            return
        self._ray = ray = self._stack.enter_context(ray_cluster())
        device, backend = self._recipe.get("device"), self._recipe.get("backend")
        device = device or {"cuda": "gpu", "int8": "cpu", "numpy": "cpu"}.get(str(backend))
        on_gpu = None if device is None else device != "cpu"
        self._share = share_of([node["Resources"] for node in ray.nodes() if node["Alive"]], self._count, on_gpu)
        if not self._share.gpus:
            self._recipe["device"] = "cpu"
        self._actor = ray.remote(num_cpus=self._share.cpus, num_gpus=self._share.gpus)(RayWorker)
        self._stack.callback(self._stop)
        for _ in range(self._count):
            self._slots.append(self._spawn(0))

    def _stop(self) -> None:
        for slot in self._slots:
            with suppress(self._ray.exceptions.RayError):
                self._ray.kill(slot.actor)

    def _spawn(self, deaths: int) -> _Slot:
        actor = self._actor.remote()
        return _Slot(actor, deque([actor.load.remote(self._recipe, self._share.threads)]), deaths)

    def _hand_out(self, plan: Plan, problems: Iterator[list[Job]]) -> None:
        """Fills each batch. Near the end no worker gets more than its share of what is left, so all end together."""
        full = math.ceil(_HELD_BATCHES * max((slot.loaded.rows for slot in self._slots if slot.loaded), default=1))
        queued = sum(map(len, self._queue))
        while queued < full * self._count and (samples := next(problems, None)):
            self._queue.append(samples)
            queued += len(samples)
        expected = sum(slot.is_expected for slot in self._slots)
        share = math.ceil((queued + sum(len(slot.held) for slot in self._slots)) / max(expected, 1))
        for slot in self._slots:
            if slot.loaded and not slot.begun:
                self._check(slot.loaded)
                slot.calls.append(slot.actor.begin.remote(self._source, plan))
                slot.begun = True
            while slot.begun and len(slot.calls) < _TURNS_AHEAD and (slot.held or self._queue):
                jobs: list[Job] = []
                while self._queue and len(slot.held) + len(jobs) < min(full, share):
                    jobs += self._queue.popleft()
                slot.held |= {job.record.key: job for job in jobs}
                slot.calls.append(slot.actor.turn.remote(jobs))

    def _collect(self) -> list[SourceUpdate]:
        """The answers that come within a second."""
        ray, updates = self._ray, []
        first = {slot.calls[0]: place for place, slot in enumerate(self._slots) if slot.calls}
        ray.wait(list(first), timeout=1)
        for call in ray.wait(list(first), num_returns=len(first), timeout=0)[0]:
            slot = self._slots[first[call]]
            try:
                answer = ray.get(slot.calls.popleft())
            except ray.exceptions.RayTaskError as error:  # it would fail the same way again
                if isinstance(error.cause, ThinklabError):
                    raise error.cause from None
                raise BackendError(f"a worker failed: {error.cause!r}") from error
            except ray.exceptions.RayError as error:
                self._slots[first[call]] = self._replace(slot, error)
                continue
            if isinstance(answer, LoadedModel):
                slot.loaded = answer
                for note in answer.notes:
                    self._warn_once(note)
            elif answer is not None:
                for stretch in answer.stretches:  # so that the successor of a dead worker goes on from there
                    add_stretch(slot.held[stretch.key].record, stretch)
                for record in answer.records:
                    del slot.held[record.key]
                    slot.deaths = 0
                updates.append(answer)
        if not any(slot.is_expected for slot in self._slots):
            text = "no worker is ready yet: the model is still loading, or other jobs hold Ray's resources"
            self._warn_once(Note("no_worker_ready", text))
        return updates

    def _replace(self, slot: _Slot, error: Exception) -> _Slot:
        """Puts a dead worker's unfinished samples first in line, and starts another in its place."""
        self._ray.kill(slot.actor)  # it may only be out of reach
        self._losses.update(slot.held.keys())
        again = next((key for key in slot.held if self._losses[key] >= MOST_DEATHS), None)
        if again or slot.deaths + 1 >= MOST_DEATHS:
            when = f"each with problem {again[0]!r} unfinished" if again else "one after another, with nothing finished"
            raise BackendError(
                f"{MOST_DEATHS} workers died, {when}. The usual cause is too little memory: use fewer workers, or "
                f"lower kv_cache_tokens or max_num_seqs. Ray says: {' '.join(str(error).split())[:600]}"
            ) from None
        lost = [list(samples) for _, samples in groupby(slot.held.values(), lambda job: job.problem.id)]
        self._queue.extendleft(reversed(lost))
        message = f"a worker died: another takes its place, and its {len(lost):,} unfinished problems go on there"
        warn(Note("worker_died", message))
        return self._spawn(slot.deaths + 1)

    def _check(self, loaded: LoadedModel) -> None:
        ours = self._identity
        if differing := [name for name in ours if loaded.identity[name] != ours[name]]:
            raise BackendError(
                f"a worker loaded another model than the run's: they differ in {', '.join(differing)}. "
                f"Give every node the same files of {self.name}, and the same kind of device"
            )
        if loaded.context < self.chat.context:
            raise BackendError(
                f"a worker has memory for a context of {loaded.context:,} tokens, not the run's {self.chat.context:,}: "
                "load the model with a max_model_len that all workers can hold"
            )

    def _warn_once(self, note: str) -> None:
        if note not in self._warned:
            self._warned.add(note)
            warn(note)


def _recipe_of(model: Model) -> dict[str, Any]:
    """The arguments that load this very model again: its commit on the hub, its back end and its kind of device."""
    record = model.describe()
    if not model.recipe:
        raise InputError(
            "workers load the model themselves, so it must come from load_model, with a folder or a hub id. Save a "
            "model object with save_pretrained first",
            "workers",
        )
    if record["device"] != "CPU" and _is_open(model):
        raise InputError(
            "this model holds most of a GPU that a worker needs. Call model.close() and give it again, or give its "
            "name: the workers load it themselves",
            "workers",
        )
    device = "cpu" if record["device"] == "CPU" else "gpu"
    return model.recipe | {"revision": record["revision"], "backend": model.backend, "device": device}


def _is_open(model: Model) -> bool:
    try:
        return model.engine is not None
    except BackendError:
        return False
