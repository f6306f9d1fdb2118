"""A running count that goes up and down, and worked solutions whose wording varies freely."""

import random
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

LARGEST_COUNT = 30
LARGEST_CHANGE = 9
STEPS = 3

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay"]
THINGS = ["coins", "shells", "cards", "beads"]
VERBS = {True: ["finds", "wins", "buys"], False: ["loses", "sells", "drops"]}

OPENINGS = ["We start from {a}.", "The count begins at {a}.", "At first there are {a}.", "Begin with {a}."]
# By whether the count rises: `a` is the count before, `b` the change and `c` the count after.
SENTENCES = {
    True: [
        "Then {a} plus {b} is {c}.",
        "Add {b} to {a} to get {c}.",
        "Now {a} + {b} = {c}.",
        "With {b} more, {a} becomes {c}.",
    ],
    False: [
        "Next {a} minus {b} is {c}.",
        "Take {b} from {a} to get {c}.",
        "So {a} - {b} = {c}.",
        "After {b} go, {a} becomes {c}.",
    ],
}
CLOSING = "The answer is {c}."


@dataclass(frozen=True)
class Problem:
    start: int
    changes: tuple[int, ...]

    @property
    def answer(self) -> int:
        return self.start + sum(self.changes)

    def lines(self, slips: Collection[int] = ()) -> list[tuple[list[str], dict[str, int]]]:
        """For each sentence of a solution: its possible wordings, and the numbers in it.

        In the steps that `slips` names, a carry or borrow is forgotten, so that 17 + 5 gives 12.
        """
        lines = [(OPENINGS, {"a": self.start})]
        count = self.start
        for step, change in enumerate(self.changes):
            result = count // 10 * 10 + (count + change) % 10 if step in slips else count + change
            lines.append((SENTENCES[change > 0], {"a": count, "b": abs(change), "c": result}))
            count = result
        return [*lines, ([CLOSING], {"c": count})]


def distinct_problems(count: int, generator: random.Random) -> list[Problem]:
    """No two have the same numbers, so any split of the list holds its problems out."""
    found: dict[Problem, None] = {}
    while len(found) < count:
        counts = [generator.randint(1, LARGEST_COUNT)]
        for _ in range(STEPS):
            near = range(
                max(1, counts[-1] - LARGEST_CHANGE), min(LARGEST_COUNT, counts[-1] + LARGEST_CHANGE) + 1
            )
            counts.append(generator.choice([value for value in near if value != counts[-1]]))
        found[Problem(counts[0], tuple(b - a for a, b in pairwise(counts)))] = None
    return list(found)


def question(problem: Problem, generator: random.Random) -> str:
    events = ", ".join(f"{generator.choice(VERBS[change > 0])} {abs(change)}" for change in problem.changes)
    return (
        f"{generator.choice(NAMES)} has {problem.start} {generator.choice(THINGS)}, {events}. How many now?"
    )


def solution(problem: Problem, generator: random.Random, slip_rate: float = 0) -> str:
    lines = problem.lines([step for step in range(STEPS) if generator.random() < slip_rate])
    return " ".join(generator.choice(wordings).format(**numbers) for wordings, numbers in lines)


def read_question(text: str) -> Problem:
    start, *events = re.findall(r"(\w+) (\d+)", text)
    return Problem(int(start[1]), tuple(int(n) if verb in VERBS[True] else -int(n) for verb, n in events))
