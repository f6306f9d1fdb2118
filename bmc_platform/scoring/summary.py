"""Evaluation results as the terminal shows them."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bmc_platform.data.summary import printable
from bmc_platform.stage import Summary


def _text(value: str, style: str = "") -> Text:
    return Text(printable(value), style=style, overflow="fold")


def _figure(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def _range(interval: list[float] | None) -> str:
    return f"{interval[0]:.1f} to {interval[1]:.1f}" if interval else "-"


def describe(summary: Summary) -> RenderableType:
    table = Table("Benchmark", box=None, pad_edge=False)
    for heading in ("Score", "95% interval", "Items", "Mean length", "Cut off", "Unparsed"):
        table.add_column(heading, justify="right")
    notes = []
    for name, result in summary["results"].items():
        table.add_row(
            _text(name),
            _text(_figure(result["score"]), "bold"),
            _range(result["interval"]),
            f"{result['n']:,}",
            f"{result['mean_length']:,.0f} {'tokens' if result['length_unit'] == 'tokens' else 'chars'}",
            _figure(result["cut_off"], ","),
            f"{result['unparsed']:,}",
        )
        if (controlled := result.get("length_controlled")) is not None:
            interval = _range(result["length_controlled_interval"])
            table.add_row("  length-controlled", _text(_figure(controlled), "bold"), interval)
        notes += [_text(f"{name}: {note}") for note in _notes(result)]
    if count := summary.get("unanswered"):
        notes.append(
            _text(f"Requests with no answer: {count:,}. The same command asks for just those again.")
        )
    against = f" against {summary['baseline']}" if "baseline" in summary else ""
    return Group(_text(summary["model"] + against, "bold"), table, *([""] if notes else []), *notes)


def _notes(result: Summary) -> list[str]:
    """All that a reader must know before comparing the score with another."""
    notes, protocol = [], result["protocol"]
    if result["limit"]:
        notes.append(
            f"only {result['limit']:,} of {result['total']:,} items, so not the full benchmark's score."
        )
    if result["judge"]:
        notes.append(
            f"win rate as judged by {result['judge']}; of {result['judgments']:,} judgments, "
            f"{result['retried_judgments']:,} needed another try and {result['failed_judgments']:,} failed."
        )
    elif result["metric"] != "accuracy":
        notes.append(f"the score is {result['metric']}, with {protocol['shots']} examples in the prompt.")
    if "wins" in result:
        notes.append(
            f"{result['wins']:,} wins, {result['ties']:,} ties and {result['losses']:,} losses; in "
            f"{result['decided_by_position']:,} the judge chose the same position both times. The baseline's "
            f"mean length is {result['baseline_mean_length']:,.0f} chars."
        )
    if result["failed"]:
        notes.append(f"{result['failed']:,} items failed and are left out; items.jsonl gives the reasons.")
    if result.get("dropped"):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in result["dropped"].items())
        notes.append(f"rows set aside: {reasons}.")
    if result.get("truncated_prompts"):
        notes.append(f"{result['truncated_prompts']:,} prompts lost their start to fit the context.")
    if protocol.get("official_data") is False:
        notes.append("the data files are not the published ones.")
    if "requested" in protocol.get("opening_by", ""):
        notes.append("the endpoint cannot go on from an opened answer, so the prompt asked for the format.")
    if "note" in result:
        notes.append(result["note"])
    return notes


def describe_screen(summary: Summary) -> RenderableType:
    counts = ", ".join(f"{count:,} in {name}" for name, count in summary["by_benchmark"].items())
    lines = [
        f"{summary['in_benchmark']:,} of {summary['rows']:,} rows ({summary['share']:.2%}) are benchmark "
        f"questions{': ' + counts if counts else ''}.",
        *(
            f"  Row {example['row']}, in {example['benchmark']}: {' '.join(example['prompt'].split())[:80]}"
            for example in summary["examples"]
        ),
    ]
    if summary["unchecked"]:
        lines.append(f"Not checked, being lm-eval's own tasks: {', '.join(summary['unchecked'])}.")
    return Group(*map(_text, lines))
