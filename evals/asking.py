"""Many requests to one model: concurrent, resumable, and stopped early when too many fail."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from evals.client import Client, Endpoint
from evals.errors import NoScore, RequestFailed, RequestRefused
from evals.journal import Journal, digest

Result = TypeVar("Result")
Entry = dict[str, Any]  # a failed request's entry is {"error": reason}
Advance = Callable[[], None]

MOST_FAILED = 0.05
SECONDS_BETWEEN_STOP_CHECKS = 0.2


class Model:
    """A model that is started when there is something to ask it, and again if it is asked after `close`."""

    def __init__(
        self, name: str, start: Callable[[], AbstractContextManager[Endpoint]], continues: bool | None = None
    ) -> None:
        self.name = name
        self.continues = continues  # whether it can go on from an opened answer; None until that is known
        self._start = start
        self._stack = ExitStack()
        self._endpoint: Endpoint | None = None

    @property
    def is_started(self) -> bool:
        return self._endpoint is not None

    def endpoint(self) -> Endpoint:
        if self._endpoint is None:
            self._endpoint = self._stack.enter_context(self._start())
        return self._endpoint

    def close(self) -> None:
        self._endpoint = None
        self._stack.close()


@dataclass(frozen=True)
class Job:
    identity: Any  # JSON that decides the result
    run: Callable[[Client], Awaitable[Entry]]


@contextmanager
def _no_progress(title: str, total: int, done: int) -> Iterator[Advance]:
    yield lambda: None


@dataclass(frozen=True)
class Asker:
    work: str  # a folder or an fsspec URI for resumable state
    progress: Callable[[str, int, int], AbstractContextManager[Advance]] = _no_progress
    say: Callable[[str], None] = lambda message: None
    check_stop: Callable[[], None] = lambda: None  # raises to end the evaluation
    unanswered: set[str] = field(default_factory=set)  # the failed requests that may succeed another time

    def once(self, model: Model, use: Callable[[Client], Awaitable[Result]]) -> Result:
        """Run `use` with a client of the model."""
        is_new = not model.is_started
        endpoint = model.endpoint()

        async def reach_and_use() -> Result:
            async with Client(endpoint) as client:
                if is_new:
                    await client.models()  # a wrong URL is found in seconds, not after every retry
                return await use(client)

        async def until_stopped() -> Result:
            task = asyncio.create_task(reach_and_use())
            while not task.done():
                self.check_stop()
                await asyncio.wait([task], timeout=SECONDS_BETWEEN_STOP_CHECKS)
            return task.result()

        return asyncio.run(until_stopped())

    def all(
        self,
        model: Model,
        title: str,
        jobs: Sequence[Job],
        *,
        before: Callable[[Client], Awaitable[None]] | None = None,
        most_failed: float = MOST_FAILED,
    ) -> list[Entry]:
        """Each job's entry, in order. Failures are not stored, so a resumed run tries them again."""
        journal = Journal(self.work)
        keys = [digest([model.name, title, job.identity]) for job in jobs]
        entries = journal.recall(keys)
        pending = {key: job for key, job in zip(keys, jobs, strict=True) if key not in entries}
        total, failed = len(entries) + len(pending), 0
        queue = iter(pending.items())

        async def work(client: Client, advance: Advance) -> None:
            nonlocal failed
            for key, job in queue:
                try:
                    entries[key] = await job.run(client)
                except RequestFailed as error:
                    entries[key] = {"error": str(error)}
                    failed += 1
                    if not isinstance(error, RequestRefused):
                        self.unanswered.add(key)
                    check_failures(title, failed, total, str(error), most_failed)
                else:
                    # Shielded, so that an answer which has arrived is stored even when we are stopping.
                    loop = asyncio.get_running_loop()
                    await asyncio.shield(loop.run_in_executor(None, journal.record, key, entries[key]))
                advance()

        async def work_through(client: Client) -> None:
            if before:
                await before(client)
            with self.progress(title, total, total - len(pending)) as advance:
                try:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(min(len(pending), client.endpoint.concurrency)):
                            group.create_task(work(client, advance))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None

        if pending:
            self.once(model, work_through)
        return [entries[key] for key in keys]


def check_failures(title: str, failed: int, total: int, reason: str, most: float = MOST_FAILED) -> None:
    if failed > most * total:
        raise NoScore(
            f"{title}: {failed} of {total} failed, more than {most:.0%}, so there is no score. {reason}"
        )
