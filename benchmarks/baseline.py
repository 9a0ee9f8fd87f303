"""The usual way to fill a grid, as the baseline: one batched `transformers` generation for each cell."""

import time
from typing import Any

import torch


class _Budgets:
    """The operator rule as a logits processor, vectorised so that it costs the baseline next to nothing."""

    def __init__(self, prompt_length: int, thinking: int | None, response: int | None, close: int, eos: int) -> None:
        self._start, self._thinking, self._response, self._close, self._eos = (
            prompt_length,
            thinking,
            response,
            close,
            eos,
        )

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step = ids.shape[1] - self._start
        before_close = ((ids[:, self._start :] == self._close).cumsum(1) == 0).sum(1)
        forced = torch.full_like(before_close, -1)
        if step == self._thinking:
            forced = torch.where(before_close == step, self._close, forced)
        if self._response is not None:
            limit = self._response + 2 * (before_close != (-1 if self._thinking is None else self._thinking))
            forced = torch.where(step - before_close - 1 == limit, self._eos, forced)
        only = torch.arange(scores.shape[1], device=scores.device) == forced[:, None]
        return scores.masked_fill((forced >= 0)[:, None] & ~only, -torch.inf)


def generate_cell(
    model: Any,
    prompts: list[list[int]],
    thinking: int | None,
    response: int | None,
    *,
    close: int,
    eos: int,
    **options: Any,
) -> tuple[list[list[int]], float]:
    """Each prompt's tokens, and the seconds taken. `options` go to `generate`."""
    length = max(map(len, prompts))
    ids = torch.tensor([[eos] * (length - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    started = time.perf_counter()
    processors = [_Budgets(length, thinking, response, close, eos)]
    output = model.generate(
        ids, attention_mask=mask, logits_processor=processors, eos_token_id=eos, pad_token_id=eos, **options
    )
    rows = output[:, length:].tolist()
    seconds = time.perf_counter() - started
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows], seconds
