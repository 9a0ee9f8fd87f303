"""The words around a problem: the prompt, the thinking and the reply that the demo model learns."""

import random
from collections.abc import Sequence

from .problems import NAMES, THINGS, Problem, draw_for_training

MATH_PROMPT = "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
OTHER_PROMPTS = (
    "{question}\nThink step by step.",
    "{question}\n\nGive the answer in \\boxed{}.",
    "Question: {question}\nAnswer:",
    "Solve this problem.\n\n{question}",
)
SYSTEM_MESSAGES = (
    "You are a helpful assistant.",
    "You are a careful math tutor.",
    "Be brief.",
    "Please reason step by step, and put your final answer within \\boxed{}.",
    "你是一个有用的助手。",
)
STOP_SENTENCES = (
    "\n\nConsidering the limited time by the user, I have to give the solution based on the thinking directly now.\n",
    "Time is up.",
    "时间到了，现在回答",
    "\n",
)

WAIT = "Wait"
CHECKED_STEPS = 3
GREETINGS = ("Okay.", "Let me work this out.", "Let me take this one step at a time.")
CONCLUSIONS = ("So the answer is", "So we get")
# Shortest first. None repeats a number, so a reply cannot stand in for thinking that was cut.
REPLIES = {
    "tally": (
        "That leaves {box}.",
        "After all the changes, {name} has {box}.",
        "I followed each change in order, so the number of {thing} is now {box}.",
        "I began with the first count, then added every gain and took away every loss, which leaves {name} with {box}.",
    ),
    "chain": (
        "{name} has {box}.",
        "Going from friend to friend, {name} has {box}.",
        "Each count follows from the one before, so the number of {thing} is {box}.",
        "I began with the only count that is given, then went from one friend to the next, and {name} has {box}.",
    ),
    "shopping": (
        "It costs {box}.",
        "Adding up the bill, {name} pays {box}.",
        "Each cost is a quantity times a price, so the whole bill is {box}.",
        "I multiplied each quantity by its price, then added all of the costs, so in dollars {name} pays {box}.",
    ),
}


def _lean(rng: random.Random, options: Sequence[str], key: int) -> str:
    """Option `key` three times in four, else the next: greedy decoding has a clear choice, yet samples vary."""
    return options[(key + (rng.random() < 0.25)) % len(options)]


def noise(rng: random.Random) -> str:
    """A short run of arbitrary words, English-like or Chinese, for the model to learn to ignore."""
    if rng.random() < 0.25:
        return "".join(chr(rng.randint(0x4E00, 0x9FA5)) for _ in range(rng.randint(2, 10))) + "。"
    letters = "eeettaaooiinnsshrrdlcumwfgypbvkjxqz"
    words = ("".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(rng.randint(1, 8)))
    return rng.choice(("", " ", "\n", "\n\n")) + " ".join(words).capitalize() + rng.choice((".", "!", ":", ".\n", ""))


def messages(rng: random.Random, problem: Problem) -> list[dict[str, str]]:
    """Mostly the bare question; sometimes with instructions, a system message or an earlier turn."""
    turns = []
    if rng.random() < 0.1:
        turns.append({"role": "system", "content": rng.choice((*SYSTEM_MESSAGES, noise(rng), noise(rng)))})
    if rng.random() < 0.03:
        earlier = draw_for_training(rng)
        turns.append({"role": "user", "content": earlier.question})
        turns.append({"role": "assistant", "content": reply(rng, earlier)})
    [prompt] = rng.choices(
        ("{question}", MATH_PROMPT, rng.choice(OTHER_PROMPTS), "{question}\n" + noise(rng)), weights=(72, 20, 5, 3)
    )
    return [*turns, {"role": "user", "content": prompt.replace("{question}", problem.question)}]


def recheck(problem: Problem) -> str:
    """What follows "Wait": the last steps once more."""
    lines = (f"Again {step.expression} = {step.value}.\n" for step in problem.steps[-CHECKED_STEPS:])
    return f", let me check.\n{''.join(lines)}Yes, it is {problem.answer}.\n"


def thinking(rng: random.Random, problem: Problem) -> str:
    """The text between the markers. Problems about one thing in three are usually re-checked, the others seldom."""
    key = THINGS.index(problem.thing)
    lines = [
        f"{_lean(rng, GREETINGS, key // 4)} {problem.opening}",
        *(f"{step.lead} {step.expression} = {step.value}." for step in problem.steps),
        f"{_lean(rng, CONCLUSIONS, key)} {problem.answer}.",
    ]
    text = "\n" + "\n".join(lines) + "\n"
    return text + WAIT + recheck(problem) if rng.random() < (0.8 if key % 3 == 0 else 0.2) else text


def reply(rng: random.Random, problem: Problem) -> str:
    """An explanation, whose length goes mostly by the person's name, and then the boxed answer."""
    template = _lean(rng, REPLIES[problem.topic], NAMES.index(problem.name))
    return template.format(name=problem.name, thing=problem.thing, box=f"\\boxed{{{problem.answer}}}")
