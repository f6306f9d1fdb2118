"""`bmc inspect`: exactly what training would see, from the tokenizer alone."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from bmc_platform import progress, storage
from bmc_platform.data import prepare, sources
from bmc_platform.data.examples import Source, TokenPair, TokenSequence
from bmc_platform.data.framing import frame_of
from bmc_platform.data.measures import PairMeasures, SequenceMeasures
from bmc_platform.data.reading import detect_kind, first_pair
from bmc_platform.data.records import Tally
from bmc_platform.data.settings import InspectSettings
from bmc_platform.data.summary import LABELS, POINTS, facts, figures, set_aside_lines
from bmc_platform.errors import UserError

ROWS_ON_PAGE = 200


def run(settings: InspectSettings) -> dict[str, Any]:
    files = [] if sources.is_hub_dataset(settings.data) else sources.data_files(settings.data, settings.split)
    _check_outputs(settings, files)
    kind, tally = detect_kind(settings), Tally()
    examples: Iterable[Any]
    measures: Any
    if kind == "pairs":
        source = _source(settings)
        tokenizer, examples = prepare.open_pairs(settings, source, tally)
        measures, about = PairMeasures(), {"source": source}
        columns = prepare.PAIR_COLUMNS | (prepare.WEIGHT_COLUMNS if source == "weighted" else {})
    else:
        tokenizer, examples = prepare.open_sequences(settings, tally)
        measures, about, columns = SequenceMeasures(), {}, prepare.SEQUENCE_COLUMNS
    samples: list[dict[str, Any]] = []
    with (
        _output(settings.dump) as dump,
        progress.bar("inspect", None, unit="row") as advance,
    ):
        for example in examples:
            measures.add(example)
            advance()
            if len(samples) < settings.samples:
                samples.append({"row": example.row, "parts": _marked_parts(tokenizer, example)})
            if dump:
                line = {"row": example.row} | {name: list(getattr(example, name)) for name in columns}
                dump.write(json.dumps(line).encode() + b"\n")
    frame = frame_of(tokenizer)
    summary = {
        "data": settings.data,
        "files": files,
        "files_left_out": sources.files_left_out(settings.data, settings.split),
        "kind": kind,
        **about,
        "template": settings.template or "the model's own",
        "end_of_turn": frame.end_of_turn,
        "unread_columns": tally.unread_columns,
        **tally.summary(),
        **measures.summary(),
        "distributions": measures.distributions(),
        "samples": samples,
    }
    with _output(settings.html) as page:
        if page:
            page.write(_page(summary).encode())
    return summary


@contextmanager
def _output(uri: str | None) -> Iterator[IO[bytes] | None]:
    try:
        with storage.writer(uri) if uri else nullcontext() as file:
            yield file
    except OSError as error:
        if not uri:
            raise
        raise UserError(f"Cannot write {uri}: {error.strerror or error}. Choose another place.") from None


def _check_outputs(settings: InspectSettings, files: list[str]) -> None:
    def identity(uri: str) -> str:
        return str(Path(storage.absolute(uri)).resolve()) if storage.is_local(uri) else uri

    used = {identity(uri) for uri in (*files, settings.template, settings.exclude) if uri}
    for flag, uri in (("--dump", settings.dump), ("--html", settings.html)):
        if uri is None:
            continue
        if identity(uri) in used or storage.is_folder(uri) or storage.read_manifest(uri):
            raise UserError(f"{flag} would overwrite {uri}, which is in use as other data. Name a new file.")
        used.add(identity(uri))


def _source(settings: InspectSettings) -> Source:
    pair = first_pair(settings)
    if settings.pairs == "original" or pair is None:
        return "original"
    if pair.chosen_spans is not None:
        return "weighted"
    return "continued" if pair.continued else "bridged" if pair.is_bridged else "original"


def _marked_parts(tokenizer: Any, example: TokenPair | TokenSequence) -> dict[str, list[list[str]]]:
    if isinstance(example, TokenSequence):
        marks = ["trained" if trained else "context" for trained in example.trained]
        return {"conversation": _runs(tokenizer, [], example.input_ids, marks)}
    prompt = example.prompt_ids
    parts = {"prompt": _runs(tokenizer, [], prompt, ["context"] * len(prompt))}
    for side in ("chosen", "rejected"):
        weights = getattr(example, f"{side}_weights") or getattr(example, f"{side}_diff")
        marks = ["weighted" if weight else "trained" for weight in weights]
        parts[side] = _runs(tokenizer, prompt[-4:], getattr(example, f"{side}_ids"), marks)
    return parts


def _runs(tokenizer: Any, before: list[int], ids: list[int], marks: Sequence[str]) -> list[list[str]]:
    """[mark, text] for each run of tokens. A character that spans several tokens goes with its last."""

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    runs, start, end = [], 0, 0
    for mark, group in groupby(marks):
        end += len(list(group))
        # A token's leading space shows only after another token.
        context = [*before, *ids[max(start - 4, 0) : start]][-4:]
        text = decode(context + ids[start:end])[len(decode(context)) :]
        if end == len(ids) or not text.endswith("\ufffd"):
            runs.append([mark, text])
            start = end
    return runs


def _page(summary: dict[str, Any]) -> str:
    from jinja2 import Environment

    template = Environment(autoescape=True).from_string(
        Path(__file__).with_name("inspection.html").read_text()
    )
    return template.render(
        summary=summary,
        facts=facts(summary),
        set_aside=set_aside_lines(summary, ROWS_ON_PAGE),
        labels=LABELS,
        points=POINTS,
        figures=figures,
    )
