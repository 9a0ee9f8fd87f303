"""Launches the kernels that make, place and accept drafts. `on` has the arrays of `StepBuffers.device`."""

from typing import Any

from thinklab.engine.backends.cuda.cache import KvCache
from thinklab.engine.backends.cuda.draft_plan import MOST_ROWS
from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.backends.cuda.inputs import HISTORY, Shape
from thinklab.engine.drafts import LEAST_CHANCE
from thinklab.ops.kernels import ceil_div, load_kernel


def draft(launch: Launcher, on: Any, cached_tokens: Any, shape: Shape, *, branching: bool) -> None:
    text, state = (cached_tokens, on.pages, on.rows, on.tokens), (on.stop_flags, on.counts, on.remaining)
    arguments = *text, *state, on.drafts, on.chances, on.draft_skips, shape.width, branching, LEAST_CHANCE
    launch(load_kernel("draft"), (shape.rows,), 1024, *arguments)


def place_drafts(launch: Launcher, on: Any, shape: Shape) -> None:
    inputs = on.drafts, on.chances, on.draft_skips, on.stop_flags, on.sample_positions
    layout = on.tokens, on.token_rows, on.positions, on.skips, on.places, on.rows, on.members
    launch(load_kernel("place_drafts"), (1,), MOST_ROWS, *inputs, *layout, shape.rows, shape.width, shape.tokens)


def accept_drafts(launch: Launcher, on: Any, cache: KvCache, eos: Any, shape: Shape) -> None:
    """Leaves the draws and the cache as if the accepted drafts had been the only ones."""
    drawn = on.sampled, on.next_tokens, on.score_history, on.counts
    inputs = on.drafts, on.draft_skips, on.stop_flags, on.rows, eos
    arguments = *drawn, *inputs, on.accept_num, on.branches, on.step_idx, len(eos), shape.rows, shape.width, HISTORY
    launch(load_kernel("accept_drafts"), (ceil_div(shape.rows, 128),), 128, *arguments)

    _, kv_heads, _, _, head_dim = next(iter(cache.layers.values())).shape
    kernel = load_kernel("keep_branch", HEAD_DIM=head_dim, KV_HEADS=kv_heads)
    places = on.pages, on.rows, on.sample_positions, on.branches
    launch(kernel, (shape.rows, len(cache.layers)), 128, cache.addresses, cache.tokens, *places)
