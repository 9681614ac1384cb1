#!/usr/bin/env bash
# Set up if needed, then run the linters and the tests.
# usage: scripts/test.sh [--fast] [pytest arguments]    --fast leaves out tests that start ranks or clusters
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh --test
PATH=$(realpath .venv)/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # or each of some hundred processes would compile the package again

selection=()
if [[ ${1:-} == --fast ]]; then
    selection=(-m "not slow and not cluster")
    shift
fi

ruff check .
ruff format --check .
find . -path ./.venv -prune -o \( -name '*.sh' -o -path ./.ci/run \) -print0 | xargs -0 shellcheck --external-sources
mypy
lint-imports
exec pytest -n 2 --dist loadfile --no-loadscope-reorder "${selection[@]}" "$@"
