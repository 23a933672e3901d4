#!/usr/bin/env bash
# Runs the tests on the oldest Python and packages that pyproject.toml allows. Arguments go to pytest.
# With none, or with --triton as the first, the kernels' tests run on the oldest Triton that they take.
set -euo pipefail
cd "$(dirname "$0")/.."
oldest=3.10

# Prints the interpreter's own path, if it has that version.
if_oldest() {
    "$@" -c "import sys; assert sys.version.startswith('$oldest.'); print(sys.executable)" 2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        if_oldest "$PYTHON"
    else
        if_oldest "python$oldest" || if_oldest python3 || PYENV_VERSION=$oldest if_oldest pyenv exec python ||
            if_oldest "$(uv python find "$oldest" 2>/dev/null)"
    fi
}

if ! found=$(find_python); then
    echo "These tests need Python $oldest, and found none in ${PYTHON:-PATH, pyenv or uv}." >&2
    echo "Install it (pyenv install $oldest, or uv python install $oldest), or name one with PYTHON=/path/to/python." >&2
    exit 1
fi
source recipes/environment.sh
PYTHON=$found use_environment ".venv-oldest-$oldest" dev tests/constraints-oldest.txt
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
workers=(-n 2 --dist loadgroup --no-loadscope-reorder)

if [ "${1:-}" != --triton ]; then
    pytest -q "${workers[@]}" "$@"
    [ $# = 0 ] && [ "$(uname)" = Linux ] || exit 0
fi
# The Triton that this torch requires is too old for the kernels, so theirs lies in a folder of its own.
triton=$(python -c 'from frugal_opt.backends import OLDEST_TRITON; print(OLDEST_TRITON)')
folder=$VIRTUAL_ENV/triton-$triton
[ -d "$folder" ] || pip install --quiet --no-compile --no-deps --target "$folder" "triton==$triton"
PYTHONPATH=$folder pytest -q "${workers[@]}" "${@:2}" tests/kernels/test_{triton_*,sketches}.py
