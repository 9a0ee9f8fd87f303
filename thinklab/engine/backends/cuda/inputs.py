"""A step's inputs and results, at fixed addresses so that a graph can use them, and moved in one copy each way."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np

from thinklab.engine.backends.cuda.attention_plan import MEMBER_FIELDS, WORK_FIELDS, AttentionPlanner
from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, Step, StepResult
from thinklab.ops.kernels import ceil_div
from thinklab.ops.limit import LimitRows


class Shape(NamedTuple):
    """All that a step's launches depend on. Steps of one shape can share a graph."""

    rows: int
    tokens: int
    width: int
    prefill_tokens: int
    prefill_work: int
    decode_work: int
    merged_tokens: int  # 0 if no token's keys are split
    penalized: bool
    scored: bool

    @property
    def mixed(self) -> bool:
        return 0 < self.prefill_tokens < self.tokens


def bucket(rows: int) -> int:
    """The batch size to which a decode step is padded: powers of two up to 32, then multiples of 32."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else ceil_div(rows, 32) * 32


class StepBuffers:
    """`host` and `device` have the same arrays, by name."""

    def __init__(
        self, config: ModelConfig, rows: int, tokens: int, width: int, burst: int, context: int, deterministic: bool
    ) -> None:
        self.deterministic = deterministic
        self.rows = rows = bucket(rows)
        self.tokens = tokens = max(tokens, rows * width)
        self.history = max(burst, width)
        self.planner = AttentionPlanner(config, cupy.cuda.Device().attributes["MultiProcessorCount"], deterministic)
        prefill_work, decode_work = self.planner.most_work(rows, tokens)
        # Results come first and the page table last, so that each copy is one stretch.
        fields: dict[str, tuple[Any, tuple[int, ...]]] = {
            "score_history": (np.float32, (rows, self.history, 2)),
            **dict.fromkeys(("sampled_history", "emitted_history"), (np.int32, (rows, self.history))),
            **dict.fromkeys(("counts", "limit_status", "max_reply_lens"), (np.int32, (rows,))),
            **dict.fromkeys(("max_think_lens", "remaining", "top_k", "sample_positions"), (np.int32, (rows,))),
            **dict.fromkeys(("seq_lens_encoder", "seq_lens_this_time", "accept_num"), (np.int32, (rows,))),
            **dict.fromkeys(("temperature", "top_p", "min_p"), (np.float32, (rows,))),
            **dict.fromkeys(("token_rows", "positions"), (np.int32, (tokens,))),
            **dict.fromkeys(("drafts", "sampled", "next_tokens"), (np.int64, (rows * width,))),
            "seeds": (np.uint64, (rows,)),
            "step_idx": (np.int64, (rows,)),
            "stop_flags": (np.bool_, (rows,)),
            "tokens": (np.int64, (tokens,)),
            "logit_rows": (np.int32, (rows * width,)),
            "rows": (np.int32, (rows, 4)),
            "prefill_work": (np.int32, (prefill_work, 2)),
            "decode_work": (np.int32, (decode_work, WORK_FIELDS)),
            "members": (np.int32, (tokens, MEMBER_FIELDS)),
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

    def upload(self, step: Step, stream: Any) -> Shape:
        host, rows = self.host, len(step.lengths)
        first_token, token_rows, positions = step.grouped()
        contexts = step.starts + step.lengths
        decoding = not step.prefill.any()
        padded = bucket(rows) if decoding else rows
        tokens = padded * step.width if decoding else len(step.tokens)
        plan = self.planner.plan(step, first_token)
        blocks = self.planner.padded(len(plan.decode_work)) if decoding else len(plan.decode_work)

        table_starts = np.arange(rows) * step.page_table.shape[1]
        values = {
            **step.limits._asdict(),
            **{name: getattr(step, name) for name in ("temperature", "top_k", "top_p", "min_p", "seeds")},
            "remaining": step.remaining,
            "tokens": step.tokens,
            "seq_lens_encoder": step.seq_lens_encoder,
            "seq_lens_this_time": step.lengths,
            "sample_positions": contexts - step.draft_counts,
            "token_rows": token_rows,
            "positions": positions,
            "drafts": step.drafts.ravel(),
            "logit_rows": step.logit_rows().ravel(),
            "rows": np.stack([table_starts, first_token, step.lengths, contexts], axis=1),
            **plan._asdict(),
            "pages": step.page_table.ravel(),
        }
        # Padding is a stopped row, a token of no row, and work for no request.
        host.counts[:] = host.logit_rows[:] = host.tokens[:tokens] = host.members[:tokens] = 0
        host.decode_work[:blocks] = 0
        host.stop_flags[:] = True
        host.token_rows[:tokens] = -1
        for name, value in values.items():
            getattr(host, name)[: len(value)] = value
        stretch = slice(self._starts["counts"], self._starts["pages"] + step.page_table.nbytes)
        self._device[stretch].set(self._host[stretch], stream)

        merged = plan.merges * (tokens if decoding else len(plan.members))
        prefill = int(step.seq_lens_encoder.sum()), len(plan.prefill_work)
        return Shape(
            padded, tokens, step.width, *prefill, blocks, merged, step.penalties is not None, step.scored is not None
        )

    def download(self, rows: int, stream: Any, *, scored: bool) -> StepResult:
        """Waits for the device."""
        stretch = slice(0 if scored else self._starts["sampled_history"], self._starts["max_think_lens"])
        self._device[stretch].get(stream, out=self._host[stretch])
        stream.synchronize()
        host = self.host
        counts = host.counts[:rows]
        histories = host.sampled_history, host.emitted_history, *[host.score_history] * scored
        return StepResult(counts.copy(), *(history[:rows, : counts.max()].copy() for history in histories))

    def limit_rows(self, rows: int) -> LimitRows:
        return LimitRows(*(getattr(self.device, name)[:rows] for name in LimitRows._fields))
