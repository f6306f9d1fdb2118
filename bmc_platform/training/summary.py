"""The results of `bmc train`, `bmc sft` and `bmc export` in the terminal."""

from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.data.summary import printable


def describe(summary: dict[str, Any]) -> RenderableType:
    unit = "pairs" if "pairs" in summary else "sequences"
    aside = ", ".join(f"{count:,} {reason}" for reason, count in summary["dropped"].items()) or "none"
    lines = {
        "Method": f"{summary['method']}, {summary['steps']:,} steps, batch size {summary['batch_size']:,}",
        "Data": f"{summary[unit]:,} {unit} to train on, {summary['held_out']:,} held out; set aside: {aside}",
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
