#!/bin/sh
# An MLflow server with its runs in PostgreSQL and its artefacts in object storage.
#
#   PGHOST, PGPORT, PGUSER, PGPASSWORD, PGDATABASE   the database; kept off the command line
#   ARTIFACTS                                        s3://bucket/folder or gs://bucket/folder
#   HOST, PORT                                       where to listen; 127.0.0.1 and 5000 by default
#
# The server asks nobody for a password, so it must stay on a private network.
set -eu

export MLFLOW_DISABLE_TELEMETRY=true
export MLFLOW_MODEL_CATALOG_URI=
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false # a dozen processes that tracking does not need

exec mlflow server \
    --backend-store-uri "postgresql+psycopg2:///${PGDATABASE:-mlflow}" \
    --artifacts-destination "${ARTIFACTS:?set it to s3://bucket/folder or gs://bucket/folder}" \
    --host "${HOST:-127.0.0.1}" \
    --port "${PORT:-5000}" \
    --workers 1
