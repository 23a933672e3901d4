#!/usr/bin/env bash
# Runs ruff, import-linter, mypy and the tests. Arguments go to pytest: --slow adds the rest of the compatibility matrix.
# --quick, as the first argument, leaves out mypy and runs the tests of the core that need only torch.
set -euo pipefail
cd "$(dirname "$0")/.."
source recipes/environment.sh
use_environment .venv-dev dev
ruff check .
ruff format --check .
PYTHONPATH=recipes lint-imports --no-cache
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
# tests/conftest.py puts the longest groups first.
workers=(-n 2 --dist loadgroup --no-loadscope-reorder)

if [ "${1:-}" = --quick ]; then
    exec pytest -q "${workers[@]}" "${@:2}" tests/test_{structure,trajectories}.py \
        tests/core/test_{against_oracle,changes_in_mid_run,evidence,inspection,limits,options,resume,subspaces}.py \
        tests/kernels/test_cpu_backend.py
fi
mypy &
types=$!
pytest -q "${workers[@]}" "$@"
wait "$types"
