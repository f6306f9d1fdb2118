# The image of every node. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t REGISTRY/bmc-platform:0.1.0 .
#
# vLLM's own image brings a CUDA, a torch and kernels that match it.
FROM vllm/vllm-openai:v0.34.0

# Ray's launcher needs ssh and rsync on the head, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && ln -sf "$(command -v python3)" /usr/local/bin/python

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY bmc_platform /tmp/source/bmc_platform
COPY evals /tmp/source/evals
COPY jobs /tmp/source/jobs
# The last three are for the autoscaler on AWS and GCP.
RUN python -m pip install --no-cache-dir "/tmp/source[gpu,s3,gcs]" boto3 google-api-python-client cryptography \
    && rm -rf /tmp/source

ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL= \
    VLLM_NO_USAGE_STATS=1 \
    DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    MLFLOW_DISABLE_TELEMETRY=true

WORKDIR /root
ENTRYPOINT []
CMD ["bmc", "--help"]
