#!/usr/bin/env bash
# Looks for races in the compiled Triton kernels with ttsem, which executes them on a CPU. No GPU is needed.
# Arguments are the cards to compile for (default: sm_90). ttsem needs Python 3.12, so it has an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ -z "${VIRTUAL_ENV:-}" ]; then
    source recipes/environment.sh
    use_environment .venv-dev dev
fi

if [ ! -x .venv-races/bin/pip ] && ! PYENV_VERSION=3.12 "${RACES_PYTHON:-python3.12}" -m venv .venv-races; then
    echo "ttsem needs Python 3.12 or newer. Name one with RACES_PYTHON=/path/to/python." >&2
    exit 1
fi
triton=$(python -c 'import triton; print(triton.__version__)')
.venv-races/bin/pip install --quiet --no-compile ttsem==0.1.0 "triton==$triton"

launches=$(mktemp -d)
trap 'rm -r "$launches"' EXIT
python -m tests.kernels.races_record "$launches" "${@:-sm_90}"
.venv-races/bin/python -P tests/kernels/races_replay.py "$launches"
