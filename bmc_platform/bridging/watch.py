"""Stop a stage whose answers are mostly unusable or missing, as soon as that is clear."""

import math
from collections import Counter

from bmc_platform.bridging.settings import AskingSettings
from bmc_platform.bridging.sheet import Outcome
from bmc_platform.bridging.statuses import ACCEPTED, CURES, FAILED, NOT_JUDGED
from bmc_platform.errors import StageError

FEWEST_TO_JUDGE_BY = 100
STANDARD_ERRORS = 3.5  # the share is looked at after every answer, so one look must rarely mislead
FAILURES_IN_A_ROW = 32


class Watch:
    def __init__(self, total: int, settings: AskingSettings) -> None:
        self.counts: Counter[str] = Counter()
        self._total = total
        self._min_accepted = settings.min_accepted
        self._allowed_failures = math.ceil(settings.max_failed * total)
        # Short answers, refusals among them, come back first, so the first few waves are no fair sample.
        self._fewest = max(FEWEST_TO_JUDGE_BY, 3 * settings.concurrency)
        self._examples: dict[str, str] = {}
        self._failures_in_a_row = 0

    @property
    def judged(self) -> int:
        return sum(count for status, count in self.counts.items() if status not in NOT_JUDGED)

    def count(self, row: int, outcome: Outcome) -> None:
        self.counts[outcome.status] += 1
        self._examples[outcome.status] = f"Row {row}: {outcome.detail}" if outcome.detail else ""
        self._failures_in_a_row = self._failures_in_a_row + 1 if outcome.status == FAILED else 0

    def check(self) -> None:
        left = self._total - self.counts.total()
        failed = self.counts[FAILED]
        outage = self._failures_in_a_row >= FAILURES_IN_A_ROW and failed + left > self._allowed_failures
        if outage or failed > self._allowed_failures or (failed and failed == self._total):
            raise StageError(
                f"{failed:,} of {self.counts.total():,} rows got no answer. {self._examples[FAILED]}\n"
                "The other answers are saved, and the same command asks only for the rest. "
                "To finish without them, raise --max-failed."
            )
        judged, accepted = self.judged, self.counts[ACCEPTED]
        if not judged or (left and judged < self._fewest):
            return
        doubt = STANDARD_ERRORS * math.sqrt(self._min_accepted * (1 - self._min_accepted) / judged)
        if accepted / judged < self._min_accepted - (doubt if left else 0):
            raise StageError(self._too_few(accepted, judged))

    def _too_few(self, accepted: int, judged: int) -> str:
        refused = [(s, n) for s, n in self.counts.most_common() if s != ACCEPTED and s not in NOT_JUDGED]
        commonest = refused[0][0]
        example = f" {self._examples[commonest]}" if self._examples[commonest] else ""
        return (
            f"{accepted:,} of {judged:,} answers were accepted, "
            f"and --min-accepted is {self._min_accepted:g}. "
            f"The rest: {', '.join(f'{count:,} {status}' for status, count in refused)}.{example}\n"
            f"{CURES.get(commonest, 'Try a stronger model or another instruction.')} "
            "Or rerun with a lower --min-accepted, such as 0, which goes on from the saved answers."
        )
