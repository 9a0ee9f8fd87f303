"""What the scheduler and a back end say to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from thinklab.engine.penalties import Penalties, draw_places
from thinklab.models.prompts import Chat
from thinklab.ops.limit import LimitRows

PAGE = 16  # tokens in a page of the KV cache


def state_count(rows: int) -> int:
    """A row reads one and at times writes one or two others. The rest are for the forks and trunks that wait."""
    return 3 * rows + 4


class StateUse(NamedTuple):
    """What a row does with the states of `states.py`. A state is as of the token at which a page begins.

    The row reads `source`, which is -1 before the first page is full. What its tokens since then gave to the layers
    lies with its `slot`. If `target_at` is past `source_at`, the step writes the state as of there to `target`.

    A burst fills page after page, and may end early. `target` then moves on in place as far as `target_at`, and `spare`
    beyond that. The result says how far the row's state came.
    """

    slot: int
    source: int
    source_at: int
    target: int
    target_at: int
    spare: int = -1


@dataclass(frozen=True)
class Step:
    """One forward pass, or a burst of decode passes. Rows are requests, in the order of their slots."""

    tokens: np.ndarray  # row after row
    lengths: np.ndarray  # each row's tokens in this step, drafts included
    starts: np.ndarray  # each row's tokens that are already cached
    prefill: np.ndarray  # bool
    page_table: np.ndarray  # [rows, pages]
    texts: list[list[int]]  # each row's tokens so far, from which a back end may draft
    drafts: np.ndarray  # [rows, most], padded with -1. There are none until `with_drafts` adds them
    temperature: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    min_p: np.ndarray
    penalties: Penalties | None  # None if no row has any
    seeds: np.ndarray
    limits: LimitRows  # a row that is in mid-prefill is flagged as stopped
    remaining: np.ndarray  # tokens that each row may still generate, and has the pages for
    burst: int  # above 1 only if every row decodes one token
    scored: np.ndarray | None = None  # bool: the rows that want their tokens' scores. None if no row does
    states: list[StateUse] | None = None  # None if the model has none
    pauses: np.ndarray | None = None  # bool: a burst may end these rows at their closing marker

    @property
    def mixed(self) -> bool:
        return bool(self.prefill.any() and not self.prefill.all())

    @property
    def draft_counts(self) -> np.ndarray:
        return (self.drafts >= 0).sum(axis=1)

    @property
    def seq_lens_encoder(self) -> np.ndarray:
        return np.where(self.prefill, self.lengths, 0).astype(np.int32)

    def logit_rows(self) -> np.ndarray:
        """The tokens whose logits are needed: each row's last own one, and its drafts."""
        rows, places = draw_places(self.drafts)
        return (np.cumsum(self.lengths) - 1 - self.draft_counts)[rows] + places

    def grouped(self) -> "Grouped":
        order = np.argsort(~self.prefill, kind="stable")
        first = np.empty_like(self.lengths)
        first[order] = np.cumsum(self.lengths[order]) - self.lengths[order]
        rows = np.repeat(order, self.lengths[order])
        return Grouped(first, rows, self.starts[rows] + np.arange(len(rows)) - first[rows])


class Grouped(NamedTuple):
    """Where the tokens stand once the reorder operator has put the prefill rows first."""

    first_token: np.ndarray  # of each row
    rows: np.ndarray  # of each token
    positions: np.ndarray  # of each token


class StepResult(NamedTuple):
    counts: np.ndarray  # tokens that each row generated
    sampled: np.ndarray  # [rows, n] as drawn; -1 where the logits were not finite
    emitted: np.ndarray  # [rows, n] after the limit operator
    scores: np.ndarray | None = None  # [rows, n, 2] of the drawn tokens; see `core/logprobs.py`
    drafted: int = 0
    accepted: int = 0
    states_at: np.ndarray | None = None  # after a burst


class LimitIds(NamedTuple):
    """The model's side of the limit operator's arguments."""

    eos: tuple[int, ...]
    inject: tuple[int, ...]
    think_end: int  # -1 where the marker is no single token
    decode_role: bool = False  # the engine takes over requests whose first token another has generated

    @classmethod
    def of(cls, chat: Chat) -> "LimitIds":
        markers = chat.markers
        think_end = markers.end.id if markers and markers.end.id is not None else -1
        return cls(chat.eos, markers.inject if markers else (), think_end)


@dataclass(frozen=True)
class Capacity:
    """How much work a back end takes at once."""

    rows: int
    tokens: int  # in one step
    pages: int
    burst: int
    drafts: int  # the most for a row in one pass
    state_bytes: int = 0  # the memory for all the rows' states, if the model has such layers


class Backend(Protocol):
    name: str
    dtype: str
    device: str
    capacity: Capacity
    limit_ids: LimitIds

    def logits(self, step: Step) -> np.ndarray:
        """Runs the decoder alone: the logits of `step.logit_rows()`, on the host."""
        ...

    def start(self, step: Step) -> Callable[[], StepResult]:
        """Starts the decoder, the sampler and the limit operator. The function that it returns waits for them."""
        ...

    def recover(self, pages: int) -> None:
        """Makes ready for new work, also after a step that failed, with an empty cache of at most `pages`."""
        ...

    def pages_that_fit(self) -> int:
        """The capacity's pages, or fewer if the memory for them has since been taken."""
        ...

    def holds_much_memory(self) -> bool:
        """Whether the cache has grown so large that an idle engine should give it back."""
        ...
