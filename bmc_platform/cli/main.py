"""The entry point: choose the command, print its result, and turn failures into exit statuses."""

import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from bmc_platform.cli.commands import COMMANDS
from bmc_platform.environment import stay_quiet
from bmc_platform.errors import StageError, Stopped, UserError, nearest
from bmc_platform.pipeline.stages import Kind, load

INTERRUPTED = 130


def main() -> None:
    # A scheduler's polite stop, such as `bmc stop`, winds down as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # large imports make many objects that stay, and each collection visits them
    try:
        status = dispatch(sys.argv[1:])
    finally:
        if session := sys.modules.get("bmc_platform.pipeline.session"):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            session.disconnect()
    if status == INTERRUPTED:
        os._exit(status)  # a stage that is still blocked in a library must not hold up the exit
    gc.freeze()  # or the exit would collect them all
    sys.exit(status)


def dispatch(words: Sequence[str]) -> int:
    """Run a command line, and give its exit status."""
    stay_quiet()
    try:
        return _run(words)
    except (UserError, StageError) as error:
        print(f"bmc: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except BrokenPipeError:  # as under `bmc logs ID | head`
        return 1
    except OSError as error:  # a full disk, say
        print(f"bmc: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, Stopped):
        print("bmc: Stopped. The same command carries on from what was saved.", file=sys.stderr, flush=True)
        return INTERRUPTED
    except SystemExit as leaving:  # argparse, after printing help
        return int(leaving.code or 0)


def usage() -> str:
    lines = [f"  {name:<9}{command.help}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: bmc COMMAND [FLAGS]\n",
            "Turn preference data into a better language model, and know that it is better.\n",
            *lines,
            "\nStart with `bmc run quickstart`. `bmc COMMAND --help` lists a command's flags.",
        ]
    )


def _run(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help", "help"):
        print(usage())
        return 0
    name = words[0]
    if name == "--version":
        print(load("pipeline.lineage:code_version")())
        return 0
    if name not in COMMANDS:
        raise UserError(f"Unknown command '{name}'. {nearest(name, COMMANDS)}")
    from bmc_platform.cli import flags, options

    command = COMMANDS[name]
    *settings, printing = flags.parse(name, command.help, options.groups(name, command), words[1:])
    describe = command.describe
    # Whatever a library prints must not land among the results.
    with redirect_stdout(sys.stderr) if describe and name != "logs" else nullcontext():
        if isinstance(command, Kind):
            summary, describe = load("cli.actions:stage")(name, *settings)
        else:
            summary = load(command.run)(*settings)
    if summary is None:
        return 0
    if printing.as_json:
        print(json.dumps(summary))
    elif describe:
        from rich.console import Console

        width = None if sys.stdout.isatty() else 120
        Console(markup=False, highlight=False, emoji=False, width=width).print(load(describe)(summary))
    return 0 if summary.get("ok", True) else summary.get("exit_status", 1)
