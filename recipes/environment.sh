# Sourced by quickstart.sh, tests/run.sh and tests/oldest.sh, from the repository's root.

# use_environment FOLDER EXTRA [CONSTRAINTS]: makes and activates a virtual environment with this checkout and extra.
use_environment() {
    local python="${PYTHON:-python3}" constraints="${3:-tests/constraints.txt}"
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "frugal_opt needs Python 3.10 or newer. Name one with PYTHON=/path/to/python." >&2
        return 1
    fi
    [ -x "$1/bin/pip" ] || "$python" -m venv "$1"
    source "$1/bin/activate"
    unset PYTHONDONTWRITEBYTECODE  # pip compiles nothing below, so modules are compiled as they are first imported

    local fingerprint
    fingerprint=$(cat pyproject.toml setup.py frugal_opt/specs/scalars.py "$constraints" $(find kernels -name '*.[ch]' -o -name '*.[ch]pp' | sort) | cksum)
    if [ "$(cat "$1/installed" 2>/dev/null)" != "$fingerprint" ]; then
        echo "Installing into $1 ..." >&2
        pip install --quiet --no-compile --constraint "$constraints" torch
        pip install --quiet --no-compile --constraint "$constraints" --editable ".[$2]"
        echo "$fingerprint" > "$1/installed"
    fi
}
