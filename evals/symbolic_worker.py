"""The program behind `evals.symbolic`: one JSON line in, one JSON line out."""

import faulthandler
import json
import sys

import math_verify

SECONDS_FOR_A_STEP = 5
SECONDS_UNTIL_EXIT = 12


def compare(gold: str, answer: str, in_prose: bool) -> tuple[str | None, bool]:
    right = math_verify.parse(rf"$\boxed{{{gold.strip('$')}}}$", parsing_timeout=SECONDS_FOR_A_STEP)
    text = answer if in_prose else rf"$\boxed{{{answer}}}$"
    found = math_verify.parse(text, parsing_timeout=SECONDS_FOR_A_STEP)
    extracted = next((item for item in found if isinstance(item, str)), None)
    return extracted, math_verify.verify(right, found, timeout_seconds=SECONDS_FOR_A_STEP)


if __name__ == "__main__":
    print("ready", flush=True)
    for line in sys.stdin:
        # This watchdog runs outside the interpreter, so it also ends a single endless multiplication.
        faulthandler.dump_traceback_later(SECONDS_UNTIL_EXIT, exit=True)
        print(json.dumps(compare(*json.loads(line))), flush=True)
        faulthandler.cancel_dump_traceback_later()
