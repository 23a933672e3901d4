#!/usr/bin/env bash
# Measures the peak memory and the perplexity of LeanAdamW beside AdamW's, and writes a page of plots.
# With arguments, it gives them to pretrain_llama.py in place of that, to compare the two in a setting of your own.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/recipes/environment.sh"
pushd "$root" > /dev/null
use_environment .venv-recipes recipes
popd > /dev/null
[ $# -gt 0 ] || exec python "$root/recipes/quickstart.py"
exec python "$root/recipes/pretrain_llama.py" --optimizer AdamW LeanAdamW "$@"
