"""A whole job on S3 and on MLflow with PostgreSQL, each of which goes away for a while."""

from contextlib import ExitStack

import pytest

from tests.cluster import job
from tests.cluster.processes import BMC, clean_environment, started, wait_for

pytestmark = pytest.mark.slow


def test_short_outages_lose_nothing(services, job_file, unbroken, tmp_path):
    out, log = f"s3://{services.bucket.name}/outages", tmp_path / "log"
    environment = clean_environment(**services.environment, EDITOR_KEY=job.API_KEY)
    command = [*BMC, "run", job_file.with_name("unscored.yaml"), "--out", out]
    with ExitStack() as s3_outage, ExitStack() as mlflow_outage, ExitStack() as stack:
        mlflow = mlflow_outage.enter_context(services.mlflow.cut(at='"grad_norm"'))  # the first step
        s3 = s3_outage.enter_context(services.s3.cut(at=job.MIDWAY))
        run = stack.enter_context(started(command, log, env=environment))

        def until(condition):
            wait_for(lambda: condition() or run.poll() is not None, log.read_text)
            assert run.poll() is None, log.read_text()

        # This is said only once the S3 library's own retries have been used up.
        until(lambda: s3.is_cut and "is not answering" in log.read_text())
        s3_outage.close()
        until(lambda: mlflow.dropped >= 2)
        with services.database.cut() as database:
            mlflow_outage.close()
            until(lambda: database.dropped >= 2)
        assert run.wait() == 0, log.read_text()

    job.assert_same(job.results(out), unbroken)
    job.assert_tracked_once(services, out)
