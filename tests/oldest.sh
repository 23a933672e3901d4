#!/usr/bin/env bash
# Runs the tests on the oldest versions that pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source recipes/environment.sh
use_environment .venv-oldest dev tests/constraints-oldest.txt
HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadgroup --no-loadscope-reorder "$@"
