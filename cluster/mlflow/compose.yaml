# MLflow and its database on a small machine beside the cluster, so that runs outlive the cluster:
#
#   PGPASSWORD=... ARTIFACTS=s3://BUCKET/mlflow PRIVATE_IP=10.0.0.5 docker compose up -d
#
# PRIVATE_IP is that machine's address in the cluster's network. Without it, only the machine itself
# can connect. The bucket is reached with the machine's role.
services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?choose a password}
    volumes: [runs:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --username=mlflow]
      interval: 5s

  mlflow:
    build: .
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}
    environment:
      PGHOST: database
      PGUSER: mlflow
      PGPASSWORD: ${PGPASSWORD}
      ARTIFACTS: ${ARTIFACTS:?name a bucket and folder}
      HOST: 0.0.0.0 # within the container; `ports` decides who can connect
    ports: ["${PRIVATE_IP:-127.0.0.1}:5000:5000"]

volumes:
  runs:
