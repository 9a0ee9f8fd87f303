"""A scripted model that behaves as SmolLM3 does: it closes with a line break, and derails after a bare marker."""

import thinklab as tl
from tests.engine.scripted import scripted

THINKING, OWN_CLOSE, ANSWER = "<think>\n1 2 3 4 5 6 7 8 9", "\n</think>\n\n", r"It is \boxed{7}"
# What follows a bare marker, by the question's first digit.
AFTER_BARE = [
    f"\n<|im_start|>user\n{ANSWER}",
    f"\n<|im_start|>user\nHm.</think>{ANSWER}",
    f"\n{ANSWER}<|im_start|>user\nOr \\boxed{{8}}",
    f"\n<|im_start|>assistant\n<think>\nAgain.</think>{ANSWER}",
    f"\n<|im_start|>assistant\n<think>\n{ANSWER}",
    f"\n<|im_start|>assistant\n{ANSWER}",
    f" 10 11</think>{ANSWER}",
    f"\n{ANSWER}",
]
DERAILED = [True] * 7 + [False]
RIGHT = [False, False, True, True, False, True, True, True]


def derailing(own_close=OWN_CLOSE, **options):
    def make_scores(chat):
        def scores(history):
            question, _, turn = chat.vocabulary.decode(history).partition("<|im_start|>assistant\n")
            thought, closed, _ = turn.partition("</think>")
            text = THINKING + own_close + ANSWER
            if closed and not text.startswith(thought + closed):
                after = "\n\n" + ANSWER if thought.endswith("\n") else AFTER_BARE[int(question.split("\n")[1][0])]
                text = thought + closed + after
            ahead = chat.vocabulary.encode(text[len(turn) :])
            logits = [-50.0] * chat.vocabulary_size
            logits[ahead[0] if ahead else chat.eos[0]] = 0
            return logits

        return scores

    return scripted(make_scores, **options)


def questions(count=8):
    problems = (tl.Problem(f"p{i:02}", f"{i % 8} and {i}", "7") for i in range(count))
    return tl.Dataset(problems, name="made up", prompt="{question}")


def sweep(out, model=None, count=8, **options):
    options = {"thinking": [5, None], "max_tokens": 90, "progress": False} | options
    return tl.sweep(model or derailing(), questions(count), out=out, **options)
