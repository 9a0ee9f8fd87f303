"""Training examples as token ids: whole traces, and traces as budget rules leave them."""

import random
from typing import Any

from . import wording
from .problems import draw_for_training
from .tokenizer import EOS, THINK_END, THINK_START

IGNORED = -100  # The label of a token that carries no loss.
ENDINGS = {"natural": 64, "cut": 26, "stop sentence": 7, "off": 3}
WAIT_SHARE = 0.06

Labelled = list[tuple[int, int]]


class Examples:
    """Draws examples, each a list of (token, label). Tokens that a prompt or a rule supplies carry no loss."""

    def __init__(self, tokenizer: Any, seed: str) -> None:
        self.tokenizer = tokenizer
        self.rng = random.Random(seed)

    def draw(self) -> Labelled:
        rng = self.rng
        problem = draw_for_training(rng)
        [ending] = rng.choices(list(ENDINGS), weights=list(ENDINGS.values()))
        prompt = self.tokenizer.apply_chat_template(
            wording.messages(rng, problem), tokenize=False, add_generation_prompt=True, enable_thinking=ending != "off"
        )
        reply = wording.reply(rng, problem) + EOS
        if ending == "off":
            return self._forced(prompt) + self._chosen(reply)

        thinking = self._chosen(THINK_START + wording.thinking(rng, problem))
        if rng.random() < WAIT_SHARE:
            thinking += rng.choice((1, 1, 2, 3)) * (self._forced(wording.WAIT) + self._chosen(wording.recheck(problem)))
        if ending == "natural":
            return self._forced(prompt) + thinking + self._chosen(f"{THINK_END}\n\n{reply}")

        kept = rng.choice((0, 0, 1, 2)) if rng.random() < 0.12 else rng.randint(0, len(thinking))
        sentence = rng.choice((*wording.STOP_SENTENCES, wording.noise(rng), wording.noise(rng)))
        close = self._forced((sentence if ending == "stop sentence" else "") + THINK_END)
        return self._forced(prompt) + thinking[:kept] + close + self._chosen(f"\n\n{reply}")

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode_batch_fast([text])[0].ids

    def _chosen(self, text: str) -> Labelled:
        return [(token, token) for token in self._encode(text)]

    def _forced(self, text: str) -> Labelled:
        return [(token, IGNORED) for token in self._encode(text)]
