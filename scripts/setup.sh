#!/usr/bin/env bash
# Prepare .venv with the versions in requirements-dev.txt. It does nothing if they are already installed.
# Usage: setup.sh [core|all]    "core" leaves out the extras and the test tools. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

case "${1:-all}" in
    core) pins=$(sed '/^$/q' requirements-dev.txt) ;;
    all) pins=$(cat requirements-dev.txt) ;;
    *) echo "usage: $0 [core|all]" >&2; exit 2 ;;
esac

# The stamp lists what is installed. The package is editable, so it depends on this folder and pyproject.toml too.
stamp=.venv/installed.txt
wanted=$(grep -v -e '^#' -e '^$' <<<"$pins"; echo "# $(pwd -P) $(cksum <pyproject.toml)")
if [ -f "$stamp" ] && ! grep -qvxFf "$stamp" <<<"$wanted"; then
    exit 0
fi

if [ ! -x .venv/bin/pip ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "streambatch needs Python 3.11 or newer; set PYTHON to one" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
echo "Installing pinned packages into $PWD/.venv" >&2
rm -f "$stamp"
echo "$wanted" >"$stamp.partial"
.venv/bin/python -m pip install --quiet --disable-pip-version-check -r "$stamp.partial" -e . >&2
mv "$stamp.partial" "$stamp"
