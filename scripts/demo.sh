#!/usr/bin/env bash
# Set up .venv, shard the standard library's source and train on it for an epoch. Arguments go to train.py.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh" core
python=$root/.venv/bin/python
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$python" "$root/scripts/write_demo_data.py" "$folder/stdlib"
"$python" -m streambatch info "$folder/stdlib"
echo
"$python" "$root/scripts/train.py" "$folder/stdlib" "$@"
