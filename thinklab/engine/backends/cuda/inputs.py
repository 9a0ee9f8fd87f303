"""A step's inputs and results, at fixed addresses so that a graph can use them; the inputs move in one copy."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np

from thinklab.engine.backends.cuda.attention_plan import MEMBER_FIELDS, MOST_TILES, WORK_FIELDS, AttentionPlanner
from thinklab.engine.backends.cuda.draft_plan import MOST_ROWS, PASS_TOKENS, Room
from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, StateUse, Step, StepResult
from thinklab.ops.kernels import ceil_div
from thinklab.ops.limit import LimitRows

HISTORY = 256  # the most tokens of a row in a burst; `penalize.cu` has a thread for each
_SMALL_MODEL = 10**9  # parameters


class Shape(NamedTuple):
    """All that a step's launches depend on. Steps of one shape can share a graph."""

    rows: int
    tokens: int
    width: int  # above 1 in a pass with drafts
    tiles: int  # of queries, in a block of the decode kernel
    prefill_tokens: int
    prefill_work: int
    decode_work: int
    merged_tokens: int  # 0 if no token's keys are split
    penalized: bool
    scored: bool

    @property
    def mixed(self) -> bool:
        return 0 < self.prefill_tokens < self.tokens

    @property
    def draws(self) -> int:
        return self.tokens if self.width > 1 else self.rows


class StepBuffers:
    """`host` and `device` have the same arrays, by name."""

    def __init__(
        self, config: ModelConfig, rows: int, tokens: int, width: int, context: int, deterministic: bool
    ) -> None:
        self.deterministic = deterministic
        self._large_grain = 32 if config.parameters < _SMALL_MODEL else 8
        self.rows = rows = self.bucket(rows)
        self.tokens = tokens = max(tokens, rows)
        places = max(min(rows, MOST_ROWS) * width, rows)
        self.draws = max(min(places, tokens, PASS_TOKENS[-1]), rows)
        processors = cupy.cuda.Device().attributes["MultiProcessorCount"]
        self._planners = {
            tiles: AttentionPlanner(config, processors, deterministic, tiles) for tiles in range(1, MOST_TILES + 1)
        }
        self.slots = max(planner.most_slots(places) for planner in self._planners.values())
        prefill_work, decode_work = self._planners[1].most_work(rows, max(tokens, places))
        # What is uploaded begins at "counts" and ends within the page table.
        fields: dict[str, tuple[Any, tuple[int, ...]]] = {
            "score_history": (np.float32, (rows, HISTORY, 2)),
            "drawn_history": (np.int32, (rows, HISTORY, 2)),
            **dict.fromkeys(("drafts", "sampled", "next_tokens"), (np.int64, (places,))),
            "chances": (np.float32, (places,)),
            "draft_skips": (np.uint32, (places,)),
            "branches": (np.uint32, (rows,)),
            "places": (np.int32, (self.draws,)),
            "counts": (np.int32, (rows,)),
            "draft_counts": (np.int32, (2,)),
            "states_at": (np.int32, (rows,)),
            **dict.fromkeys(("limit_status", "max_reply_lens", "logit_rows"), (np.int32, (rows,))),
            **dict.fromkeys(("max_think_lens", "remaining", "top_k", "sample_positions"), (np.int32, (rows,))),
            **dict.fromkeys(("seq_lens_encoder", "seq_lens_this_time", "accept_num"), (np.int32, (rows,))),
            **dict.fromkeys(("temperature", "top_p", "min_p"), (np.float32, (rows,))),
            **dict.fromkeys(("token_rows", "positions"), (np.int32, (tokens,))),
            "skips": (np.uint32, (tokens,)),  # the host's stay 0
            **dict.fromkeys(("tokens", "grouped_tokens"), (np.int64, (tokens,))),
            "seeds": (np.uint64, (rows,)),
            "step_idx": (np.int64, (rows,)),
            **dict.fromkeys(("stop_flags", "pauses"), (np.bool_, (rows,))),
            "rows": (np.int32, (rows, 4)),
            "state_uses": (np.int32, (rows, len(StateUse._fields))),
            "prefill_work": (np.int32, (prefill_work, 2)),
            "decode_work": (np.int32, (decode_work, WORK_FIELDS)),
            "members": (np.int32, (max(tokens, places), MEMBER_FIELDS)),
            "pages": (np.int32, (rows * ceil_div(context, PAGE),)),
        }
        sizes = {name: np.dtype(dtype).itemsize * int(np.prod(shape)) for name, (dtype, shape) in fields.items()}
        *starts, total = np.cumsum([0, *(ceil_div(size, 16) * 16 for size in sizes.values())]).tolist()
        self._starts = dict(zip(fields, starts, strict=True))
        self._host, self._device = cupyx.zeros_pinned(total, np.uint8), cupy.zeros(total, np.uint8)

        def views(memory: Any) -> SimpleNamespace:
            parts = {name: memory[start : start + sizes[name]] for name, start in self._starts.items()}
            return SimpleNamespace(
                **{name: parts[name].view(kind).reshape(shape) for name, (kind, shape) in fields.items()}
            )

        self.host, self.device = views(self._host), views(self._device)

    def bucket(self, rows: int) -> int:
        """The batch size to which a decode step is padded: powers of two up to 32, then multiples of 16.

        Above 128 the products take time for each row, but on a small model less than it takes to capture more graphs.
        """
        grain = 16 if rows <= 128 else self._large_grain
        return 1 << (rows - 1).bit_length() if rows <= 32 else ceil_div(rows, grain) * grain

    def upload(self, step: Step, stream: Any, room: Room | None = None) -> Shape:
        """With `room`, the passes of this burst have drafts."""
        host, rows = self.host, len(step.lengths)
        first_token, token_rows, positions = step.grouped()
        contexts = step.starts + step.lengths
        decoding = not step.prefill.any()
        padded = self.bucket(rows) if decoding else rows
        width, tokens, tiles = room or (1, padded if decoding else len(step.tokens), 1)
        planner = self._planners[tiles]
        plan = planner.plan(step, first_token, width)
        members = padded * width if decoding else len(plan.members)
        blocks = planner.padded(len(plan.decode_work)) if decoding else len(plan.decode_work)

        table_starts = np.arange(rows) * step.page_table.shape[1]
        values = {
            **step.limits._asdict(),
            **{name: getattr(step, name) for name in ("temperature", "top_k", "top_p", "min_p", "seeds")},
            "remaining": np.minimum(step.remaining, HISTORY),
            "pauses": np.zeros(rows, bool) if step.pauses is None else step.pauses,
            "tokens": step.tokens,
            "seq_lens_encoder": step.seq_lens_encoder,
            "seq_lens_this_time": step.lengths,
            "sample_positions": contexts,
            "token_rows": token_rows,
            "positions": positions,
            "logit_rows": np.cumsum(step.lengths) - 1,
            "rows": np.stack([table_starts, first_token, step.lengths, contexts], axis=1),
            **plan._asdict(),
            "pages": step.page_table.ravel(),
        }
        if step.mixed:
            values["grouped_tokens"] = step.tokens[np.argsort(np.repeat(~step.prefill, step.lengths), kind="stable")]
        if step.states:
            values |= {"state_uses": step.states, "states_at": [use.source_at for use in step.states]}
        # Padding is a stopped row, a token of no row, and work for no request.
        host.counts[:] = host.draft_counts[:] = host.logit_rows[:] = host.tokens[:tokens] = 0
        host.decode_work[:blocks] = host.members[:members] = host.rows[:] = 0
        host.stop_flags[:] = True
        host.token_rows[:tokens] = -1
        for name, value in values.items():
            getattr(host, name)[: len(value)] = value
        stretch = slice(self._starts["counts"], self._starts["pages"] + step.page_table.nbytes)
        self._device[stretch].set(self._host[stretch], stream)

        prefill = int(step.seq_lens_encoder.sum()), len(plan.prefill_work)
        options = step.penalties is not None, step.scored is not None
        return Shape(padded, tokens, width, tiles, *prefill, blocks, plan.merges * members, *options)

    def download(self, rows: int, stream: Any, shape: Shape) -> StepResult:
        """Waits for the device."""
        for name in ("drawn_history", *["score_history"] * shape.scored):
            getattr(self.device, name)[:rows].get(stream, out=getattr(self.host, name)[:rows], blocking=False)
        stretch = slice(self._starts["counts"], self._starts["limit_status"])
        self._device[stretch].get(stream, out=self._host[stretch])
        stream.synchronize()
        host = self.host
        counts = host.counts[:rows].copy()
        sampled, emitted = host.drawn_history[:rows, : counts.max()].transpose(2, 0, 1).copy()
        scores = host.score_history[:rows, : counts.max()].copy() if shape.scored else None
        drafted, accepted = host.draft_counts.tolist()
        states_at = None if shape.prefill_tokens else host.states_at[:rows].copy()
        return StepResult(counts, sampled, emitted, scores, drafted, accepted, states_at)

    def limit_rows(self, rows: int) -> LimitRows:
        return LimitRows(*(getattr(self.device, name)[:rows] for name in LimitRows._fields))
