"""A model that costs nothing, for sweeps of thousands of problems or of real lengths. Its sweeps are real ones."""

from contextlib import contextmanager

import thinklab as tl
from tests.engine.scripted import END, EOS, OPENING, erratic, scripted


def numbered(count):
    return tl.Dataset([tl.Problem(f"p{number}", str(number), "1") for number in range(count)], prompt="{question}")


def instant(lengths, is_right=lambda problem, thought, seed: True, *, stride=10**6, rows=64):
    """`lengths(problem)` gives its thinking and response. Each step adds up to `stride` tokens to `rows` outputs.

    `model.generated` counts the tokens. The step numbered `model.fails_at` raises a KeyboardInterrupt.
    """
    model = scripted(erratic, chat_template=OPENING, context=32768, engine={"kv_cache_tokens": 32768})
    vocabulary = model.chat.vocabulary
    [word], wrong, right = map(vocabulary.encode, (" has", " 2", " 1"))
    model.generated, model.steps, model.fails_at = 0, 0, None

    def rest(asked):
        problem = int(vocabulary.decode(asked.prompt).split("user\n")[1].split("<")[0])
        (thinking, response), path = lengths(problem), asked.prefix
        if END not in path:
            path = [*[word] * thinking, END]
            if asked.pause_at_close:
                return path[len(asked.prefix) :]
        close = path.index(END)
        answer = right if is_right(problem, path[:close].count(word), asked.seed) else wrong
        path = path[: close + 1] + [token for token in path[close + 1 :] if token not in (word, *answer)]
        return [*path, *[word] * (response - len(answer)), *answer, EOS][len(asked.prefix) :]

    class Session:
        shows_tokens, generated_tokens = True, 0

        def __init__(self):
            self.open = {}

        @property
        def has_room(self):
            return len(self.open) < rows

        def submit(self, key, asked):
            self.open[key] = [], rest(asked)[: asked.max_tokens]

        def poll(self):
            model.steps += 1
            if model.steps == model.fails_at:
                raise KeyboardInterrupt
            for made, whole in self.open.values():
                made += (new := whole[len(made) : len(made) + stride])
                model.generated, self.generated_tokens = model.generated + len(new), self.generated_tokens + len(new)
            ended = [key for key, (made, whole) in self.open.items() if len(made) == len(whole)]
            return [(key, self.open.pop(key)[0]) for key in ended]

        def under_way(self):
            return [(key, made) for key, (made, _) in self.open.items()]

    model.session = contextmanager(lambda: (yield Session()))
    return model
