"""Synthetic word problems of three topics and eight levels, each with its worked steps."""

import hashlib
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

NAMES = (
    *("Ann", "Ben", "Cara", "Dev", "Eva", "Finn", "Gia", "Hugo"),
    *("Ida", "Jon", "Kim", "Leo", "Mia", "Noor", "Omar", "Pia"),
)
THINGS = ("apples", "books", "cards", "coins", "cups", "eggs", "hats", "pens", "plums", "shells", "stamps", "toys")
LEVELS = range(1, 9)

GAINS = ("finds", "buys", "gets", "wins")
LOSSES = ("loses", "sells", "drops", "gives away")
TALLY_CHANGES = (1, 2, 3, 4, 6, 8, 11, 14)
CHAIN_LINKS = (1, 2, 3, 4, 5, 7, 9, 12)
# Digits in the quantity and in the price of each purchase. A product is worked in one step, so long ones are hard.
SHOPPING_DIGITS = (
    ((1, 2),),
    ((1, 1), (1, 2)),
    ((1, 1), (1, 2), (1, 2)),
    ((1, 1), (1, 1), (1, 2), (1, 2), (1, 2)),
    ((1, 2), (2, 2)),
    ((1, 2), (2, 2), (2, 2)),
    ((1, 2), (2, 3)),
    ((1, 2), (3, 3)),
)


@dataclass(frozen=True)
class Step:
    """One line of working: the words that lead in, the sum and its value."""

    lead: str
    expression: str
    value: int


@dataclass(frozen=True)
class Problem:
    """A question about how many `thing` one person, `name`, has or pays for."""

    topic: str
    level: int
    question: str
    name: str
    thing: str
    opening: str
    steps: tuple[Step, ...]

    @property
    def answer(self) -> int:
        return self.steps[-1].value


def tally(rng: random.Random, level: int) -> Problem:
    """A running total of gains and losses."""
    name, thing, total = rng.choice(NAMES), rng.choice(THINGS), rng.randint(10, 99)
    opening = f"{name} starts with {total} {thing}."
    sentences, steps = [f"{name} has {total} {thing}."], []
    for amount in rng.sample(range(2, 60), TALLY_CHANGES[level - 1]):
        loses = amount < total and rng.random() < (0.8 if total > 90 else 0.5)
        sentences.append(f"{name} {rng.choice(LOSSES if loses else GAINS)} {amount}.")
        after = total - amount if loses else total + amount
        steps.append(Step("Then", f"{total} {'-' if loses else '+'} {amount}", after))
        total = after
    sentences.append(f"How many {thing} does {name} have now?")
    return Problem("tally", level, " ".join(sentences), name, thing, opening, tuple(steps))


def chain(rng: random.Random, level: int) -> Problem:
    """Each person's count is given relative to another's, and the facts come in any order."""
    first, *others = rng.sample(NAMES, CHAIN_LINKS[level - 1] + 1)
    thing, count = rng.choice(THINGS), rng.randint(5, 60)
    opening = f"We know that {first} has {count} {thing}."
    facts, steps, known = [f"{first} has {count}."], [], first
    for name in others:
        amount = rng.randint(2, 40)
        if count < 35 and rng.random() < 0.4:
            amount = rng.randint(2, 4)
            relation, sign, after = "times as many as", "*", count * amount
        elif amount < count and rng.random() < 0.6:
            relation, sign, after = "fewer than", "-", count - amount
        else:
            relation, sign, after = "more than", "+", count + amount
        facts.append(f"{name} has {amount} {relation} {known}.")
        steps.append(Step(f"Then {name} has", f"{count} {sign} {amount}", after))
        known, count = name, after
    rng.shuffle(facts)
    question = f"Some friends count their {thing}. {' '.join(facts)} How many {thing} does {known} have?"
    return Problem("chain", level, question, known, thing, opening, tuple(steps))


def shopping(rng: random.Random, level: int) -> Problem:
    """A bill: quantities times prices, added up."""
    sizes = list(SHOPPING_DIGITS[level - 1])
    rng.shuffle(sizes)
    name, things = rng.choice(NAMES), rng.sample(THINGS, len(sizes))
    purchases, total = [], 0
    steps: list[Step] = []
    for thing, digits in zip(things, sizes, strict=True):
        quantity, price = (rng.randrange(max(2, 10 ** (n - 1)), 10**n) for n in digits)
        cost = quantity * price
        purchases.append(f"{quantity} {thing} at ${price} each")
        steps.append(Step(f"The {thing} cost", f"{quantity} * {price}", cost))
        if total:
            steps.append(Step("That makes", f"{total} + {cost}", total + cost))
        total += cost
    listed = " and ".join(filter(None, (", ".join(purchases[:-1]), purchases[-1])))
    question = f"{name} buys {listed}. How many dollars does {name} pay?"
    return Problem("shopping", level, question, name, things[0], f"We need what {name} pays.", tuple(steps))


TOPICS: dict[str, Callable[[random.Random, int], Problem]] = {"tally": tally, "chain": chain, "shopping": shopping}


def is_held_out(question: str) -> bool:
    """Whether a question is kept for testing, as one in eight is.

    Only its numbers decide, so a test problem cannot reach training with other names or in another order.
    """
    numbers = " ".join(sorted(re.findall(r"\d+", question)))
    return hashlib.sha256(numbers.encode()).digest()[0] % 8 == 0


def draw(rng: random.Random, topic: str, level: int, *, held_out: bool) -> Problem:
    """A random problem from the test side or from the training side."""
    while True:
        problem = TOPICS[topic](rng, level)
        if is_held_out(problem.question) == held_out:
            return problem


def draw_for_training(rng: random.Random) -> Problem:
    """A random training problem, every topic and level being equally likely."""
    return draw(rng, rng.choice(list(TOPICS)), rng.choice(LEVELS), held_out=False)
