#!/usr/bin/env bash
# Runs ruff, import-linter, mypy and the tests. Arguments go to pytest: --slow adds the rest of the compatibility matrix.
set -euo pipefail
cd "$(dirname "$0")/.."
source recipes/environment.sh
use_environment .venv-dev dev
ruff check .
ruff format --check .
PYTHONPATH=recipes lint-imports --no-cache
mypy &
types=$!
HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadgroup "$@"
wait "$types"
