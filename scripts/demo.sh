#!/usr/bin/env bash
# Set up if needed, then run `resnet demo` with the given flags.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m resnet demo "$@"
