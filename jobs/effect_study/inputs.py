"""Everything that the study's job reads, made from one seed."""

import json
import random
from itertools import islice
from pathlib import Path

from bmc_platform import storage
from bmc_platform.errors import UserError

from . import editor, task

ROWS = {"demonstrations": 32_000, "questions": 2_000, "validation": 400, "test": 1_000}
# The start model learns the arithmetic and a bad habit, which leaves room to gain and to lose.
SLIP_RATES = {"demonstrations": 0.5}
RECORD = "inputs.json"
FORMAT = 1


def splits(share: float) -> dict[str, list[dict[str, str]]]:
    """No problem is in two of them."""
    generator = random.Random(0)
    problems = iter(task.distinct_problems(sum(ROWS.values()), generator))
    full = {
        name: [_row(problem, generator, SLIP_RATES.get(name, 0)) for problem in islice(problems, count)]
        for name, count in ROWS.items()
    }
    # Cutting the demonstrations too would leave a model that writes nothing to correct.
    return {
        name: rows if name == "demonstrations" else rows[: round(share * len(rows))]
        for name, rows in full.items()
    }


def _row(problem: task.Problem, generator: random.Random, slip_rate: float) -> dict[str, str]:
    return {
        "question": task.question(problem, generator),
        "solution": task.solution(problem, generator, slip_rate),
        "answer": str(problem.answer),
    }


def write(folder: Path, share: float) -> None:
    """Write them once, so that a second run of the study resumes the first."""
    record = str(folder / RECORD)
    if storage.exists(record):
        made = storage.read_json(record)
        storage.check_format(record, made["format"], FORMAT)
        if made["share"] != share:
            raise UserError(f"{folder} was made with --share {made['share']}. Give that, or another --out.")
        return
    from . import untrained

    made = splits(share)
    for name, rows in made.items():
        storage.write_text(str(folder / f"{name}.jsonl"), "".join(json.dumps(row) + "\n" for row in rows))
    storage.write_text(str(folder / "instruction.txt"), editor.INSTRUCTION)
    texts = (row[column] for row in made["demonstrations"] for column in ("question", "solution"))
    untrained.save_model(folder / "untrained", texts)
    storage.write_json(record, {"format": FORMAT, "share": share})
