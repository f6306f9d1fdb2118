from contextlib import closing

import pytest

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.generation import shards
from bmc_platform.generation.journal import Journal
from bmc_platform.generation.requests import Completion, Request


@pytest.fixture(params=["", "memory://"])
def work(request, tmp_path):
    return f"{request.param}{tmp_path}"


def test_answers_come_back_and_faults_do_not(work):
    answers = [Completion(1, "é\u2028\n", True, 3, 4), Completion(3, "")]
    with closing(Journal(work)) as journal:
        journal.add([answers[0], Completion(2, fault="failed")])
        assert list(Journal(work).replay()) == answers[:1]
        journal.add(answers[1:])
    assert set(Journal(work).replay()) == set(answers)


def test_a_damaged_part_is_asked_again_and_a_newer_one_is_refused(work):
    storage.write_text(storage.join(work, "answers", "a.json"), '{"format": 1, "compl')
    assert not list(Journal(work).replay())
    storage.write_json(storage.join(work, "answers", "b.json"), {"format": 2})
    with pytest.raises(UserError, match="format 2"):
        list(Journal(work).replay())


def test_shards_hold_every_request_once(work):
    requests = [Request(row, [{"role": "user", "content": "四\n\u2028" * row}], row) for row in range(7)]
    uri = storage.join(work, "requests.jsonl")
    parts = [shards.read(uri, **span) for span in shards.write(uri, requests, 3)]
    assert parts == [requests[:3], requests[3:6], requests[6:]]
