"""A model whose next token is any function of the tokens so far, on the real engine.

It keeps token ids in the KV pages and reads each row's history back through its page table, so a slip in paging shows
as a wrong token. Its bursts go through the drafter and the limit operator step by step, as the GPU's do.
"""

import dataclasses
import zlib
from functools import cache

import numpy as np

from thinklab.chat.files import ModelFiles
from thinklab.engine.backends.draw import draw_tokens
from thinklab.engine.drafts import with_drafts
from thinklab.engine.loading import start_engine
from thinklab.engine.model import Model
from thinklab.engine.options import EngineOptions
from thinklab.engine.step import PAGE, StepResult
from thinklab.models.loading import load_chat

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
        rows, drafted, accepted = len(step.lengths), 0, 0
        counts, live = np.zeros(rows, int), np.ones(rows, bool)
        shape = rows, step.burst * (1 + self.capacity.drafts)
        sampled, emitted, scores = np.zeros(shape, int), np.zeros(shape, int), np.zeros((*shape, 2), np.float32)
        for later in reversed(range(step.burst)):
            wide = with_drafts(step, self.capacity.drafts, self.capacity.tokens)
            result = draw_tokens(self._logits(wide, live), wide, self.limit_ids)
            new = np.nonzero(np.arange(result.sampled.shape[1]) < result.counts[:, None])
            places = new[0], counts[new[0]] + new[1]
            sampled[places], emitted[places] = result.sampled[new], result.emitted[new]
            if result.scores is not None:
                scores[places] = result.scores[new]
            counts, drafted, accepted = counts + result.counts, drafted + result.drafted, accepted + result.accepted
            if not later:
                break
            last = emitted[np.arange(rows), counts - 1]
            live = live & (result.counts < step.remaining) & ~np.isin(last, self.limit_ids.eos)
            live &= ~(step.pauses & (last == self.limit_ids.think_end))
            step = _advanced(
                step, [result.emitted[row, : result.counts[row] * live[row]].tolist() for row in range(rows)]
            )
        return StepResult(counts, sampled, emitted, None if step.scored is None else scores, drafted, accepted)

    def _logits(self, step, live):
        for row, tokens in enumerate(np.split(step.tokens, np.cumsum(step.lengths)[:-1])):
            places = step.starts[row] + np.arange(len(tokens) * live[row])
            self._cache[step.page_table[row, places // PAGE], places % PAGE] = tokens[: len(places)]
        logits = []
        for row, drafts in enumerate(step.draft_counts):
            end = step.starts[row] + step.lengths[row]
            history = self._cache[step.page_table[row]].ravel()[:end].tolist()
            assert -1 not in history
            logits += [self._scores(history[: end - drafts + j]) for j in range(1 + drafts)]
        return np.array(logits, np.float32)


def _advanced(step, new):
    """The next pass of a burst, after each row's `new` tokens. A row that has none has ended."""
    counts = np.array([len(tokens) for tokens in new])
    texts = [text + tokens for text, tokens in zip(step.texts, new, strict=True)]
    if penalties := step.penalties:
        added = np.repeat(counts, 2)
        tokens = np.insert(
            penalties.tokens, np.repeat(penalties.starts[1:], added), [t for row in new for t in 2 * row]
        )
        penalties = penalties._replace(starts=penalties.starts + np.cumsum([0, *added]), tokens=tokens)
        penalties = penalties._replace(bias_rows=penalties.bias_rows + np.outer(counts, [0, 0, 1, 0]))
    return dataclasses.replace(
        step,
        tokens=np.array([text[-1] for text in texts]),
        texts=texts,
        starts=step.starts + counts,
        remaining=np.where(counts, step.remaining - counts, 0),
        limits=step.limits._replace(step_idx=step.limits.step_idx + counts, stop_flags=counts == 0),
        penalties=penalties,
    )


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
