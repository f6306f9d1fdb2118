"""AlpacaEval 2: one judgment for each prompt, read from the judge's log-probabilities.

The judge's prompt and the length control are alpaca-eval's. The requests are ours, so that they are retried,
counted and resumed like all others.
"""

import json
import math
import random
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from evals.asking import Asker, Entry, Job, Model
from evals.client import Client, Reply
from evals.errors import EndpointError, EvalError, RequestFailed, RequestRefused
from evals.items import Benchmark, Message
from evals.journal import digest
from evals.results import Row, outcome, unscored_row
from evals.statistics import Z_95
from evals.templates import fill

PROMPT_FILE = "alpaca_eval/evaluators_configs/alpaca_eval_clf_gpt4_turbo/alpaca_eval_clf.txt"
DECODING = {"max_tokens": 1, "temperature": 1, "logprobs": True, "top_logprobs": 5}
TRIES = 3


@cache
def _turns() -> list[tuple[str, str]]:
    """Split before any response is put in, so that no response can open a turn of its own."""
    template = Path(str(distribution("alpaca_eval").locate_file(PROMPT_FILE))).read_text()
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)\s*<\|im_end\|>", template, re.S)


def judge_messages(instruction: str, first: str, second: str) -> list[Message]:
    return [
        {"role": role, "content": fill(text, instruction=instruction, output_1=first, output_2=second)}
        for role, text in _turns()
    ]


def preference_for_second(top_logprobs: Mapping[str, float]) -> float | None:
    """The judge calls the first response m and the second M."""
    first, second = (
        sum(math.exp(min(logprob, 0)) for token, logprob in top_logprobs.items() if token.strip() == name)
        for name in "mM"
    )
    return second / (first + second) if first + second > 0 else None


@dataclass(frozen=True)
class AlpacaJudging:
    seed: int
    gamed: bytes | None  # df_gamed.csv, which the length control needs
    why_not_controlled: str | None = None

    def try_judge(self, asker: Asker, judge: Model) -> None:
        messages = judge_messages("What is 2 + 2?", "4", "5")
        try:
            reply: Reply = asker.once(judge, lambda client: client.chat(messages, **DECODING))
        except RequestFailed as error:
            raise EndpointError(
                f"The judge failed a trial judgment, which needs top_logprobs. {error}"
            ) from None
        if not reply.top_logprobs:
            raise EndpointError(
                f"The judge '{judge.name}' returns no top_logprobs, which alpacaeval2 needs. "
                "Use a server that gives them, or leave out --judge-endpoint to have the judge served."
            )
        if preference_for_second(reply.top_logprobs) is None:
            asker.say(f"The judge '{judge.name}' gave no verdict in a trial. It may be too weak for this.")

    def judge(
        self, asker: Asker, judge: Model, benchmark: Benchmark, answers: list[Entry]
    ) -> tuple[list[Row], dict[str, Any], dict[str, Any]]:
        """The rows, what to add to the summary, and what to add to its protocol."""
        rows, jobs = {}, {}
        for item, answer in zip(benchmark.items, answers, strict=True):
            row = rows[item.index] = unscored_row(item, answer) | {"baseline": item.baseline}
            if "error" in answer:
                continue
            if answer["response"] == item.baseline:
                row |= {"verdict": "tie", "score": 0.5, "weight": 1}
                continue
            ours_first = random.Random(f"{self.seed} {item.index}").random() < 0.5
            pair = [item.baseline or "", answer["response"]]
            messages = judge_messages(item.prompt, *(pair[::-1] if ours_first else pair))
            jobs[item.index] = Job([item.index, messages], partial(_ask, messages, ours_first))
        judged = asker.all(judge, f"{benchmark.name} judgments", list(jobs.values()))
        for index, entry in zip(jobs, judged, strict=True):
            rows[index] |= (
                entry if "error" in entry else entry | {"verdict": outcome(entry["score"]), "weight": 1}
            )
        counts = {
            "judgments": len(judged),
            "failed_judgments": sum("error" in entry for entry in judged),
            "retried_judgments": sum(entry.get("retried", False) for entry in judged),
        }
        ordered = list(rows.values())
        return ordered, counts | self._length_control(ordered), {"judge_prompt_sha256": digest(_turns())}

    def _length_control(self, rows: list[Row]) -> dict[str, Any]:
        if self.gamed is None:
            return {
                "length_controlled": None,
                "note": f"No length-controlled rate: {self.why_not_controlled}",
            }
        # Difficulty is looked up by position, so every item keeps its row, judged or not.
        annotations = [
            {
                "output_1": row["baseline"],
                "output_2": row["baseline"] if row["response"] is None else row["response"],
                "preference": None if row["score"] is None else 1 + row["score"],
            }
            for row in rows
        ]
        if len({len(row["output_1"]) - len(row["output_2"]) for row in annotations}) == 1:
            note = "No length-controlled rate: the responses are as long as the baseline's."
            return {"length_controlled": None, "note": note}
        done = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("length_control.py"))],
            input=json.dumps([annotations, self.gamed.decode()]),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise EvalError(f"alpaca-eval's length control failed: {done.stderr.strip()[-300:]}")
        rate, error = json.loads(done.stdout.splitlines()[-1])
        interval = [max(0, rate - Z_95 * error), min(100, rate + Z_95 * error)]
        return {"length_controlled": rate, "length_controlled_interval": interval}


async def _ask(messages: list[Message], ours_first: bool, client: Client) -> Entry:
    for attempt in range(TRIES):
        reply = await client.chat(messages, **DECODING)
        if (second := preference_for_second(reply.top_logprobs)) is not None:
            return {
                "score": 1 - second if ours_first else second,
                "extracted": "M" if second > 0.5 else "m",
                "shown_as": "m" if ours_first else "M",
                "retried": attempt > 0,
            }
    raise RequestRefused(
        f"Neither m nor M was among the judge's likeliest tokens: {list(reply.top_logprobs)}. "
        "Use a stronger judge."
    )
