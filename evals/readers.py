"""Each built-in benchmark's files, as items."""

import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from evals.choices import OPTIONS_HEADING
from evals.extraction import boxed
from evals.items import Item
from evals.sources import origins

Read = Callable[[str], bytes]


def _lines(content: bytes) -> Iterator[tuple[int, Any]]:
    return enumerate(json.loads(line) for line in content.splitlines() if line.strip())


def _problems(name: str, read: Read) -> Iterator[Item]:
    for index, row in _lines(read(f"{name}/test.jsonl")):
        yield Item(index, row["problem"], row["answer"], row.get("solution", ""))


def _strategyqa(read: Read) -> Iterator[Item]:
    for index, row in enumerate(json.loads(read("strategyqa/dev.json"))):
        # In the form of the other QA sets, which is the form that the paper's models are trained on.
        prompt = f"{row['question']}{OPTIONS_HEADING}yes\nno"
        yield Item(index, prompt, "yes" if row["answer"] else "no")


def _gsm8k(read: Read) -> Iterator[Item]:
    for index, row in _lines(read("gsm8k/test.jsonl")):
        yield Item(index, row["question"], row["answer"].rpartition("####")[2].strip(), row["answer"])


def _math5000(read: Read) -> Iterator[Item]:
    from pyarrow import parquet

    files = [name for name in origins() if name.startswith("math5000/")]
    rows = (row for name in files for row in parquet.read_table(io.BytesIO(read(name))).to_pylist())
    for index, row in enumerate(rows):
        yield Item(index, row["problem"], boxed(row["solution"]) or "", row["solution"])


def _mawps(read: Read) -> Iterator[Item]:
    for index, row in _lines(read("mawps/test.jsonl")):
        yield Item(index, row["input"], str(row["target"]))


def _tabmwp(read: Read) -> Iterator[Item]:
    for index, row in enumerate(json.loads(read("tabmwp/problems_test1k.json")).values()):
        title = f"{row['table_title']}\n" if row["table_title"] else ""
        unit = f" (Unit: {row['unit']})" if row["unit"] else ""
        options = OPTIONS_HEADING + "\n".join(row["choices"]) if row["choices"] else ""
        prompt = f"{title}{row['table']}\n\n{row['question']}{unit}{options}"
        yield Item(index, prompt, row["answer"], row["solution"], passages=(row["question"], row["table"]))


def _alpacaeval2(read: Read) -> Iterator[Item]:
    for index, row in enumerate(json.loads(read("alpacaeval2/gpt4_1106_preview_outputs.json"))):
        yield Item(index, row["instruction"], baseline=row["output"])


def _arenahard(read: Read) -> Iterator[Item]:
    answers = {row["question_id"]: row for _, row in _lines(read("arenahard/gpt-4-0314.jsonl"))}
    for index, row in _lines(read("arenahard/question.jsonl")):
        baseline = answers[row["question_id"]]["choices"][0]["turns"][0]["content"]
        yield Item(index, row["turns"][0]["content"], baseline=baseline)


READERS: dict[str, Callable[[Read], Iterator[Item]]] = {
    **{name: partial(_problems, name) for name in ("ecqa", "qasc", "openbookqa", "math")},
    "strategyqa": _strategyqa,
    "gsm8k": _gsm8k,
    "math5000": _math5000,
    "mawps": _mawps,
    "tabmwp": _tabmwp,
    "alpacaeval2": _alpacaeval2,
    "arenahard": _arenahard,
}
