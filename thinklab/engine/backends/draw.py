"""The end of a step on the host: sample, accept drafts, and pass every token through the limit operator."""

import numpy as np

from thinklab import ops
from thinklab.engine import drafts
from thinklab.engine.penalties import penalize
from thinklab.engine.sampler import sample, score
from thinklab.engine.step import LimitIds, Step, StepResult


def draw_tokens(logits: np.ndarray, step: Step, ids: LimitIds) -> StepResult:
    width = step.width
    positions = (step.starts + step.lengths - step.draft_counts)[:, None] + np.arange(width)
    scored = None if step.scored is None else np.repeat(step.scored, width)
    own_logits = None if scored is None else logits[scored]
    if step.penalties:
        logits = penalize(logits, step.penalties, step.drafts)
    settings = step.temperature, step.top_k, step.top_p, step.min_p, step.seeds
    temperature, top_k, top_p, min_p, seeds = (np.repeat(values, width) for values in settings)
    sampled = sample(logits, temperature, top_k, top_p, min_p, seeds, positions.ravel()).reshape(-1, width)
    scores = None
    if own_logits is not None:
        scores = np.full((*sampled.shape, 2), np.nan, np.float32)
        scores.reshape(-1, 2)[scored] = score(own_logits, sampled.ravel()[scored])

    emitted = sampled.copy()
    think, reply, generated, status, stopped = step.limits
    eos = np.array(ids.eos, np.int64)
    shared = stopped, eos, np.array(ids.inject, np.int64), ids.think_end, ids.decode_role
    counts = drafts.accepted(sampled, step.drafts, eos)
    if width == 1:
        ops.limit_thinking_content_length(emitted, think, reply, generated, status, *shared)
    else:
        last_step = generated + counts - 1  # puts token j at step generated + j, as in plain decoding
        ops.speculate_limit_thinking_content_length(emitted, think, reply, last_step, status, counts, *shared)
    return StepResult(np.where(stopped, 0, counts), sampled, emitted, scores)
