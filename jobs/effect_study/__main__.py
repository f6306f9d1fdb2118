"""Make the study's inputs, serve its editor, run its job and write its report."""

import argparse
import sys
from pathlib import Path

from bmc_platform.cli.main import dispatch
from bmc_platform.errors import UserError
from bmc_platform.progress import say

from . import editor, inputs

SMALLEST_SHARE = 0.02


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bmc_jobs.effect_study", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `bmc run`")
    parser.add_argument("--out", type=Path, default="runs/effect-study", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8731, help="the editor's; default: %(default)s")
    parser.add_argument("--share", type=float, default=1.0, help="of the questions, for a short trial")
    options = parser.parse_intermixed_args(arguments)
    if not SMALLEST_SHARE <= options.share <= 1:
        parser.error(f"--share must lie between {SMALLEST_SHARE} and 1")
    out = options.out.resolve()
    try:
        with editor.serving(options.port) as endpoint:
            inputs.write(out / "inputs", options.share)
            variables = [f"inputs={out / 'inputs'}", f"endpoint={endpoint}"]
            status = dispatch(
                ["run", "effect-study", *variables, *options.overrides, "--out", str(out / "job")]
            )
    except UserError as error:
        say(str(error))
        return 2
    return status or dispatch(["report", str(out / "job"), "--out", str(out / "report.html")])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
