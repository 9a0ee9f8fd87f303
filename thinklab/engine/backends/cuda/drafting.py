"""Launches `kernels/draft.cu` and `kernels/place_drafts.cu`. `on` has the arrays of `StepBuffers.device`."""

from typing import Any

from thinklab.engine.backends.cuda.draft_plan import MOST_ROWS
from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.backends.cuda.inputs import Shape
from thinklab.engine.drafts import LEAST_CHANCE, WINDOW
from thinklab.ops.kernels import load_kernel


def draft(launch: Launcher, on: Any, cached_tokens: Any, shape: Shape) -> None:
    text, state = (cached_tokens, on.pages, on.rows, on.tokens), (on.stop_flags, on.counts, on.remaining)
    arguments = *text, *state, on.drafts, on.chances, shape.width, LEAST_CHANCE
    launch(load_kernel("draft"), (shape.rows,), 1024, *arguments, shared_bytes=4 * WINDOW)


def place_drafts(launch: Launcher, on: Any, shape: Shape) -> None:
    inputs = on.drafts, on.chances, on.stop_flags, on.sample_positions
    layout = on.tokens, on.token_rows, on.positions, on.places, on.rows, on.members
    launch(load_kernel("place_drafts"), (1,), MOST_ROWS, *inputs, *layout, shape.rows, shape.width, shape.tokens)
