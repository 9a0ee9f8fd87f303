"""A model whose next token is any function of the tokens so far, on the real engine.

It keeps token ids in the KV pages and reads each row's history back through its page table, so a slip in paging shows
as a wrong token. Its bursts go through the limit operator step by step, as the GPU's do.
"""

import dataclasses
import zlib
from functools import cache

import numpy as np

from thinklab.chat.files import ModelFiles
from thinklab.chat.prompts import load_chat
from thinklab.engine.backends.draw import draw_tokens
from thinklab.engine.loading import start_engine
from thinklab.engine.model import Model
from thinklab.engine.options import EngineOptions
from thinklab.engine.step import PAGE, StepResult

END, THINK, EOS = 703, 702, 701
OPENING = (  # a template that opens the thinking block itself
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


class ScriptedBackend:
    name, dtype, device = "scripted", "float32", "CPU"

    def __init__(self, scores, burst, limit_ids, options):
        self.limit_ids, self._scores = limit_ids, scores
        self.capacity = options.capacity(*options.batch(32, 256), burst, wanted=8192, affordable=10**6)
        self.steps = []
        self.recover(self.capacity.pages)

    def recover(self, pages):
        self._cache = np.full((pages, PAGE), -1)

    def pages_that_fit(self):
        return self.capacity.pages

    def holds_much_memory(self):
        return False

    def start(self, step):
        self.steps.append(step)
        return lambda: self._run(step)

    def _run(self, step):
        parts, live = [], np.ones(len(step.lengths), bool)
        counts = np.zeros(len(live), int)
        for _ in range(step.burst):
            parts.append(result := draw_tokens(self._logits(step, live), step, self.limit_ids))
            counts += result.counts
            live = live & (counts < step.remaining) & ~np.isin(result.emitted[:, 0], self.limit_ids.eos)
            limits = step.limits._replace(step_idx=step.limits.step_idx + 1, stop_flags=~live)
            step = dataclasses.replace(step, tokens=result.emitted[:, 0], starts=step.starts + live, limits=limits)
            if penalties := step.penalties:
                tokens = np.insert(penalties.tokens, penalties.starts[1:], np.repeat(step.tokens, 2))
                starts = penalties.starts + np.arange(len(penalties.starts))
                step = dataclasses.replace(step, penalties=penalties._replace(starts=starts, tokens=tokens))
        sampled, emitted = (np.hstack([getattr(part, name) for part in parts]) for name in ("sampled", "emitted"))
        scores = None if step.scored is None else np.hstack([part.scores for part in parts])
        return StepResult(counts, sampled, emitted, scores)

    def _logits(self, step, live):
        for row, tokens in enumerate(np.split(step.tokens, np.cumsum(step.lengths)[:-1])):
            places = step.starts[row] + np.arange(len(tokens) * live[row])
            self._cache[step.page_table[row, places // PAGE], places % PAGE] = tokens[: len(places)]
        logits = []
        for row, drafts in enumerate(step.draft_counts):
            end = step.starts[row] + step.lengths[row]
            history = self._cache[step.page_table[row]].ravel()[:end].tolist()
            assert -1 not in history
            logits += [self._scores(history[: min(end - drafts + j, end)]) for j in range(step.width)]
        return np.array(logits, np.float32)


@cache
def _chat(source, context, options):
    return load_chat(ModelFiles(source), context, **dict(options))


def scripted(make_scores, *, source="demo", context=400, burst=1, engine=None, **chat_options):
    """`make_scores(chat)` gives the function from the tokens so far to the logits."""
    chat = _chat(source, context, tuple(chat_options.items()))

    def backend(_config, _tensors, limit_ids, options):
        return ScriptedBackend(make_scores(chat), burst, limit_ids, options)

    chat, started = start_engine(backend, None, None, chat, EngineOptions(context, **engine or {}))
    return Model("scripted", chat, started, {"fingerprint": "scripted", "family": "scripted", "parameters": 0})


def saying(script, **options):
    """A model that says `script(text of its turn so far)` and then EOS. A plain text is said whatever is forced."""

    def make_scores(chat):
        vocabulary = chat.vocabulary

        def scores(history):
            start = max(i for i, token in enumerate(history) if vocabulary.added.get(token) == "<|im_start|>")
            turn = history[start + 1 + len(vocabulary.encode("assistant\n")) :]
            if callable(script):
                ahead = vocabulary.encode(script(b"".join(vocabulary.pieces(turn)).decode(errors="ignore")))
            else:
                ahead = (vocabulary.encode(script) if isinstance(script, str) else script)[len(turn) :]
            logits = np.full(chat.vocabulary_size, -50.0)
            logits[ahead[0] if ahead else chat.eos[0]] = 0
            return logits

        return scores

    return scripted(make_scores, **options)


def erratic(chat):
    """Logits that depend on the whole history, and that often open, close, stop, or start a marker or a character."""
    encode = chat.vocabulary.encode
    marker = list(chat.markers.end.ids)
    opener = list(chat.markers.start.ids) if chat.markers.start else []
    words, character = encode(" has 1 2"), encode("时")

    def scores(history):
        rng = np.random.default_rng(zlib.crc32(np.array(history).tobytes()))
        logits = np.full(chat.vocabulary_size, -50.0)
        logits[words] = 1.5
        logits[[marker[0], character[0]]] = 0.3
        logits[[*chat.eos, *opener[:1]]] = -0.3
        for whole in (marker, opener, character):
            for size in range(1, len(whole)):
                if history[-size:] == whole[:size]:
                    logits[whole[size]] = 5.5
        if opener and history[-2:] == encode("assistant\n")[-2:]:
            logits[opener[0]] = 5
        return logits + rng.standard_normal(len(logits)) * 1.2

    return scores
