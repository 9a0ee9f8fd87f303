import json
import random
import re
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from data.recipe import benchmark, problems, wording

FILE = Path(__file__).parents[2] / "data" / "demo.jsonl"
RECORDS = [json.loads(line) for line in FILE.read_text(encoding="utf-8").splitlines()]


def solve(question):
    """The answer from the question's text alone, sharing no code with the generator."""
    if "dollars" in question:
        return sum(int(count) * int(price) for count, price in re.findall(r"(\d+) \w+ at \$(\d+)", question))
    if "friends" in question:

        def count(name):
            fact = re.search(rf"{name} has (\d+)(?: (more|fewer|times) [a-z ]+([A-Z]\w+))?\.", question)
            amount, relation, other = int(fact[1]), fact[2], fact[3]
            if relation is None:
                return amount
            base = count(other)
            return {"more": base + amount, "fewer": base - amount, "times": base * amount}[relation]

        return count(re.search(r"does (\w+) have", question)[1])
    signs = dict.fromkeys(("has", "finds", "buys", "gets", "wins"), 1)
    signs |= dict.fromkeys(("loses", "sells", "drops", "away"), -1)
    return sum(signs[verb] * int(amount) for verb, amount in re.findall(r"(\w+) (\d+)", question))


def numbers(question):
    return tuple(sorted(map(int, re.findall(r"\d+", question))))


def test_the_file_is_what_the_script_makes():
    assert FILE.read_text(encoding="utf-8") == benchmark.benchmark()


def test_the_benchmark_has_a_thousand_distinct_problems():
    assert [record["id"] for record in RECORDS] == [f"p{index}" for index in range(1000)]
    assert len({record["question"] for record in RECORDS}) == 1000


def test_every_answer_follows_from_its_question():
    assert [record["answer"] for record in RECORDS] == [str(solve(record["question"])) for record in RECORDS]


@pytest.mark.parametrize("size", [24, 64, 200, 500])
def test_a_prefix_has_the_mix_of_the_whole(size):
    whole, prefix = (Counter((r["topic"], r["level"]) for r in records) for records in (RECORDS, RECORDS[:size]))
    assert set(whole) == set(product(problems.TOPICS, problems.LEVELS))
    assert all(abs(prefix[key] - count * size / 1000) < 1.5 for key, count in whole.items())


def test_training_never_draws_the_numbers_of_a_test_problem():
    assert all(problems.is_held_out(record["question"]) for record in RECORDS)
    tested = {numbers(record["question"]) for record in RECORDS}
    rng = random.Random(0)
    # Level 1 has so few sets of numbers that the generator meets the benchmark's unless it is kept from them.
    assert tested & {numbers(problems.shopping(rng, 1).question) for _ in range(200)}
    assert not tested & {numbers(problems.draw_for_training(rng).question) for _ in range(10_000)}


def test_training_traces_are_right_at_every_step():
    rng = random.Random(1)
    for _ in range(1000):
        problem = problems.draw_for_training(rng)
        sums = re.findall(r"(\d+) ([-+*]) (\d+) = (-?\d+)", wording.thinking(rng, problem))
        for left, sign, right, value in sums:
            a, b = int(left), int(right)
            assert int(value) == {"+": a + b, "-": a - b, "*": a * b}[sign] > 0
        answer = str(solve(problem.question))
        assert sums[-1][-1] == answer
        reply = wording.reply(rng, problem)
        assert reply.endswith(f"\\boxed{{{answer}}}.")
        assert re.findall(r"\d+", reply) == [answer]
