# docker build -t REGISTRY/bmc-mlflow:0.1.0 cluster/mlflow
FROM python:3.12-slim
RUN pip install --no-cache-dir "mlflow>=3.19,<4" psycopg2-binary boto3 google-cloud-storage \
    && useradd --create-home --uid 1000 mlflow
COPY serve.sh /usr/local/bin/serve.sh
USER 1000
WORKDIR /home/mlflow
CMD ["sh", "/usr/local/bin/serve.sh"]
