"""Symbolic equality, decided by math-verify in a process of its own.

Its time limits work only on a main thread, and nothing but a kill stops SymPy inside 9^{9^{9^9}}.
"""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from evals.errors import EvalError

_lock = threading.Lock()
_worker: subprocess.Popen[str] | None = None


def compare(gold: str, answer: str, *, in_prose: bool = False) -> tuple[str | None, bool]:
    """The expression found in `answer`, and whether it equals `gold`. One that takes too long does not."""
    global _worker
    if gold.replace(" ", "") == answer.replace(" ", ""):
        return answer, True
    with _lock:
        if _worker is None or _worker.poll() is not None:
            _stop()
            _worker = _start()
        assert _worker.stdin and _worker.stdout
        print(json.dumps([gold, answer, in_prose]), file=_worker.stdin, flush=True)
        if not (line := _worker.stdout.readline()):
            _stop()
            return None, False
    extracted, correct = json.loads(line)
    return extracted, correct


def _start() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
    # Its own session keeps Ctrl-C from it; it ends when our end of its input closes.
    worker = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    if not (worker.stdout and worker.stdout.readline()):
        raise EvalError(f"math-verify does not start. To see why, run: {' '.join(command)}")
    return worker


@atexit.register
def _stop() -> None:
    global _worker
    if _worker is not None:
        with suppress(OSError), _worker:
            _worker.kill()
        _worker = None
