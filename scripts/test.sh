#!/usr/bin/env bash
# Set up .venv and run the tests, from the repository's root. Arguments go to pytest; "-n 0" runs in one process.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

bash scripts/setup.sh all
exec .venv/bin/python -m pytest -n 2 "$@"
