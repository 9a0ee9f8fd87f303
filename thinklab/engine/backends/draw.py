"""The end of a step on the host: sample, accept drafts, and pass every token through the limit operator."""

import numpy as np

from thinklab import ops
from thinklab.engine import drafts
from thinklab.engine.penalties import draw_places, penalize
from thinklab.engine.sampler import sample, score
from thinklab.engine.step import LimitIds, Step, StepResult


def draw_tokens(logits: np.ndarray, step: Step, ids: LimitIds) -> StepResult:
    rows, places = draw_places(step.drafts)
    positions = (step.starts + step.lengths - step.draft_counts)[rows] + places
    penalized = penalize(logits, step.penalties, step.drafts) if step.penalties else logits
    settings = step.temperature, step.top_k, step.top_p, step.min_p, step.seeds
    temperature, top_k, top_p, min_p, seeds = (values[rows] for values in settings)
    sampled = np.zeros((len(step.lengths), places.max() + 1), np.int64)
    sampled[rows, places] = sample(penalized, temperature, top_k, top_p, min_p, seeds, positions)
    scores = None
    if step.scored is not None:
        scores, wanted = np.full((*sampled.shape, 2), np.nan, np.float32), step.scored[rows]
        scores[rows[wanted], places[wanted]] = score(logits[wanted], sampled[rows[wanted], places[wanted]])

    emitted = sampled.copy()
    think, reply, generated, status, stopped = step.limits
    eos = np.array(ids.eos, np.int64)
    shared = stopped, eos, np.array(ids.inject, np.int64), ids.think_end, ids.decode_role
    counts = drafts.accepted(sampled, step.drafts, eos)
    if not places.any():
        ops.limit_thinking_content_length(emitted, think, reply, generated, status, *shared)
    else:
        last_step = generated + counts - 1  # puts token j at step generated + j, as in plain decoding
        ops.speculate_limit_thinking_content_length(emitted, think, reply, last_step, status, counts, *shared)
    return StepResult(
        np.where(stopped, 0, counts), sampled, emitted, scores, int(np.count_nonzero(places)), int((counts - 1).sum())
    )
