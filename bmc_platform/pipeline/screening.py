"""Putting a contamination check between raw training data and the benchmarks that it leads to."""

from collections.abc import Mapping

from bmc_platform.data.settings import SourceSettings
from bmc_platform.pipeline.graph import Node
from bmc_platform.pipeline.picking import benchmarks

READS_TRAINING_DATA = ("pairs", "bridge", "weigh", "sft", "train")


def with_screens(nodes: list[Node], later: Mapping[Node, list[Node]], max_share: float) -> list[Node]:
    """The nodes, with a `screen` before each that reads a raw file and has an eval after it."""
    screens: list[Node] = []
    for node in nodes:
        evals = [other for other in later[node] if other.kind == "eval"]
        if node.kind not in READS_TRAINING_DATA or "data" not in node.values or not evals:
            continue
        values = {name: node.values[name] for name in SourceSettings.model_fields if name in node.values}
        values |= {
            "benchmark": sorted({name for other in evals for name in benchmarks(other)}),
            "max_share": max_share,
        }
        for theirs, ours in (("data_dir", "data_dir"), ("columns", "benchmark_columns")):
            if given := [other.values[theirs] for other in evals if other.values.get(theirs)]:
                values[ours] = given[0]
        needs = {"exclude": node.needs["exclude"]} if "exclude" in node.needs else {}
        screen = next((other for other in screens if (other.values, other.needs) == (values, needs)), None)
        if screen is None:
            stage = f"{node.stage}.screen"  # no stage of the user's has a dot in its name
            is_first = all(other.stage != stage for other in screens)
            screens.append(screen := Node(stage, "screen", {} if is_first else node.axes, values, needs))
        node.needs["exclude"] = screen
    return screens + nodes
