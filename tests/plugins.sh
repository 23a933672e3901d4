#!/usr/bin/env bash
# Tests a plugin against the real package, in an environment of its own: `bash tests/plugins.sh axolotl` or `swift`.
# Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
case "${1:-}" in
    axolotl) needed=(--requirement tests/plugins/axolotl.txt) alone=(axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7) ;;
    swift) needed=(ms-swift==4.6.0) alone=(ms-swift==4.6.0) ;;
    *) echo "Usage: bash tests/plugins.sh axolotl|swift [pytest's arguments]" >&2 && exit 2 ;;
esac
[ -x ".venv-$1/bin/pip" ] || "${PYTHON:-python3}" -m venv ".venv-$1"
source ".venv-$1/bin/activate"
unset PYTHONDONTWRITEBYTECODE

fingerprint=$(cat tests/plugins.sh tests/plugins/*.txt | cksum)
if [ "$(cat ".venv-$1/installed" 2>/dev/null)" != "$fingerprint" ]; then
    echo "Installing into .venv-$1 ..." >&2
    pip install --quiet --no-compile "$(grep ^torch== tests/constraints.txt)" pytest "${needed[@]}"
    pip install --quiet --no-compile --no-deps "${alone[@]}"
    echo "$fingerprint" > ".venv-$1/installed"
fi
PYTHONPATH=$PWD OMP_NUM_THREADS=1 exec pytest -q --slow "tests/plugins/test_$1.py" "${@:2}"
