"""What joins `evals` to the platform: served models, progress, errors and stored items."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from bmc_platform import models, progress, storage
from bmc_platform.data.templates import INSTRUCTION, template_source
from bmc_platform.errors import StageError, UserError
from bmc_platform.scoring.settings import AskingSettings
from bmc_platform.stage import StageContext, Summary
from evals.asking import Asker, Model
from evals.client import Endpoint
from evals.errors import EvalError, InputError
from evals.results import Result, Row

ITEMS_FORMAT = 1
# JSON may hold these as they are, but many readers would end the line there.
OTHER_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
IN_FLIGHT, IN_FLIGHT_FOR_A_GPU = 64, 256
# A server of ours queues what it cannot batch, and on a CPU the queue can be long.
HOSTED_SECONDS, SERVED_SECONDS = 600, 3600


@contextmanager
def platform_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise UserError(str(error)) from None
    except EvalError as error:
        raise StageError(f"{error} What has finished is kept: the same command goes on from there.") from None


def asker_for(context: StageContext) -> Asker:
    return Asker(
        context.work,
        progress=lambda title, total, done: progress.bar(title, total, unit="item", done=done),
        say=progress.say,
        check_stop=context.check_stop,
    )


def model_for(
    settings: AskingSettings,
    context: StageContext,
    name: str,
    url: str | None,
    key_variable: str,
    template: str | None = None,
) -> closing[Model]:
    """The model at `url`, or with no URL one that we serve from the first request until it is closed."""
    if url is None:
        return closing(Model(name, partial(_served, settings, context, name, template), continues=True))
    endpoint = Endpoint(
        url,
        name,
        os.environ.get(key_variable),
        concurrency=settings.concurrency or IN_FLIGHT,
        requests_per_minute=settings.requests_per_minute,
        timeout=settings.timeout or HOSTED_SECONDS,
    )
    return closing(Model(name, lambda: nullcontext(endpoint)))


@contextmanager
def _served(
    settings: AskingSettings, context: StageContext, name: str, template: str | None
) -> Iterator[Endpoint]:
    placement = context.place(settings)

    from bmc_platform.serving.app import served

    in_flight = min(1000, IN_FLIGHT_FOR_A_GPU * placement.workers) if placement.gpus else IN_FLIGHT
    with served({"model": name}, placement, template=template, check_stop=context.check_stop) as server:
        yield Endpoint(
            server.url,
            "model",
            server.api_key,
            concurrency=settings.concurrency or in_flight,
            timeout=settings.timeout or SERVED_SECONDS,
            attempts=10,  # about two minutes, in which a lost replica is replaced
            context=server.max_lengths["model"],
        )


def require_template(name: str, url: str | None, template: str | None = None) -> None:
    """Refuse a model that we could not chat with. Loading its tokenizer here would take seconds."""
    if url:
        return
    if template:
        template_source(template)
        return
    folder = models.fetch(name, weights=False)
    config = folder / "tokenizer_config.json"
    if not (
        any(folder.glob("chat_template.*")) or (config.exists() and b'"chat_template"' in config.read_bytes())
    ):
        raise UserError(
            f"{name} has no chat template, as is usual for a base model. Pass --template {INSTRUCTION} or a "
            "Jinja file. A judge must have its own."
        )


def template_of(settings: AskingSettings) -> str:
    return "the endpoint's" if settings.endpoint else settings.template or "the model's own"


def store(result: Result, context: StageContext) -> Summary:
    """Write the result's items, and give its summary."""
    write_rows(storage.join(context.out, result.name, "items.jsonl"), result.rows)
    return result.summary | {"items_format": ITEMS_FORMAT}


def write_rows(uri: str, rows: list[Row]) -> None:
    with storage.writer(uri) as file:
        for row in rows:
            line = json.dumps(row, ensure_ascii=False).translate(OTHER_LINE_ENDS)
            file.write(line.encode(errors="replace") + b"\n")
