#!/usr/bin/env bash
# Checks every vLLM setting that the project passes against the real package. Needs no GPU.
# vLLM (3 GB) goes into .tools/vllm, an environment that lies over .venv and keeps its CPU build of torch.
set -euo pipefail
cd "$(dirname "$0")/../.."
version=0.34.0
python=.tools/vllm/bin/python

if [ ! -e ".tools/vllm/installed-$version" ]; then
    .venv/bin/python -m venv --clear .tools/vllm
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    echo "import site; site.addsitedir('$(.venv/bin/python -c "$packages")')" >"$($python -c "$packages")/project.pth"
    $python -m pip install --quiet --no-compile --no-deps "vllm==$version"
    # vLLM lists what it needs on any machine first, and then, from numba on, what it needs for CUDA.
    $python -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' |
        sed '/^numba/,$d' >.tools/vllm/requirements.txt
    $python -m pip install --quiet --no-compile --no-warn-conflicts -r .tools/vllm/requirements.txt
    touch ".tools/vllm/installed-$version"
fi

# The tests skip where vLLM is missing, so a broken install has to fail here.
VLLM_NO_USAGE_STATS=1 $python -c 'from vllm import SamplingParams'
$python -m pytest "$@" tests/*/test_vllm*.py
