"""The results of `bmc train`, `bmc sft` and `bmc export` in the terminal."""

from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.data.summary import printable


def describe_steps(steps: int, batch_size: int) -> str:
    return f"{steps:,} step{'s' * (steps != 1)}, batch size {batch_size:,}"


def describe_data(summary: dict[str, Any]) -> str:
    unit = "pairs" if "pairs" in summary else "sequences"
    return (
        f"{summary[unit]:,} {unit} to train on, {summary['held_out']:,} held out; "
        f"set aside: {_reasons(summary['dropped']) or 'none'}"
    )


def _reasons(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def describe(summary: dict[str, Any]) -> RenderableType:
    lines = {
        "Method": f"{summary['method']}, {describe_steps(summary['steps'], summary['batch_size'])}",
        "Data": describe_data(summary),
        "Loss": f"{summary['first_loss']:.4f} at the first step, {summary['loss']:.4f} at the last",
    }
    if "margin" in summary:
        lines["Reward margin"] = (
            f"{summary['margin']:+.4g} at the last step, accuracy {summary['accuracy']:.0%}"
        )
    if "val_loss" in summary:
        formats = {"loss": ".4f", "margin": "+.4g", "accuracy": ".0%", "kl": ".3g"}
        lines["Held out"] = ", ".join(
            f"{name} {summary[f'val_{name}']:{spec}}"
            for name, spec in formats.items()
            if f"val_{name}" in summary
        )
    if aside := _reasons(summary.get("validation_dropped", {})):
        lines["Held out"] += f"; set aside: {aside}"
    workers = "1 worker" if summary["workers"] == 1 else f"{summary['workers']} workers"
    lines["Speed"] = (
        f"{summary['tokens_per_second']:,.0f} tokens a second on {workers} in {summary['precision']}; "
        f"{summary['seconds']:,.0f} s in all"
    )
    return _table(lines | {"Model": summary["model"]})


def describe_export(summary: dict[str, Any]) -> RenderableType:
    return _table({"Checkpoint": summary["checkpoint"], "Model": summary["model"]})


def _table(lines: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in lines.items():
        table.add_row(label, Text(printable(value)))
    return table
