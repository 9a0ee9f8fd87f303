"""Write the demo benchmark: python -m data.recipe.benchmark FILE."""

import argparse
import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from .problems import LEVELS, Problem, draw

# Problems at each level of each topic, set from the trained model's accuracy by level for a plateau near 88%.
MIX = {
    "tally": (40, 50, 55, 55, 55, 45, 35, 25),
    "chain": (75, 85, 55, 45, 25, 15, 12, 8),
    "shopping": (50, 85, 70, 30, 35, 20, 18, 12),
}


def held_out_problems(topic: str, level: int, count: int) -> list[Problem]:
    """The first `count` distinct test problems of one topic and level."""
    rng = random.Random(f"test {topic} {level}")
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        problem = draw(rng, topic, level, held_out=True)
        problems[problem.question] = problem
    return list(problems.values())


def benchmark(mix: Mapping[str, Sequence[int]] = MIX) -> str:
    """The benchmark as JSON lines. Each topic and level is spread evenly, so any prefix has the mix of the whole."""
    rng = random.Random("order")
    placed = [
        ((index + rng.random()) / count, problem)
        for topic, counts in mix.items()
        for level, count in zip(LEVELS, counts, strict=True)
        for index, problem in enumerate(held_out_problems(topic, level, count))
    ]
    placed.sort(key=lambda pair: pair[0])
    records = (
        {"id": f"p{index}", "question": p.question, "answer": str(p.answer), "topic": p.topic, "level": p.level}
        for index, (_, p) in enumerate(placed)
    )
    return "".join(json.dumps(record) + "\n" for record in records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.parse_args().file.write_text(benchmark(), encoding="utf-8", newline="\n")
