#!/usr/bin/env bash
# Run a quick subset of the tests on the lowest versions that pyproject.toml allows, of everything but torch.
# Each environment holds only those versions, and takes torch and the test tools from .venv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash scripts/setup.sh all
venv=$PWD/.venv

# Usage: lowest NAME "GROUPS" PYTEST_ARGUMENTS...    A group is an extra, or "core".
lowest() {
    local folder=.tools/lowest-$1 pins
    pins=$("$venv/bin/python" - $2 <<'END'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
groups = project["optional-dependencies"] | {"core": project["dependencies"]}
for requirement in sorted({one for name in sys.argv[1:] for one in groups[name] if not one.startswith("torch>")}):
    if ">=" not in requirement:
        sys.exit(f"give {requirement} a lower bound in pyproject.toml")
    print(requirement.partition(",")[0].replace(">=", "=="))
END
    )
    if [ "$pins" != "$(cat "$folder/installed.txt" 2>/dev/null)" ]; then
        "$venv/bin/python" -m venv --clear --without-pip "$folder"
        local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
        printf '%s\n' "$PWD" "$("$venv/bin/python" -c "$packages")" >"$("$folder/bin/python" -c "$packages")/venv.pth"
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile $pins
        echo "$pins" >"$folder/installed.txt"
    fi
    # The plugins that .venv lists may be missing from the lower versions of their packages.
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$folder/bin/python" -m pytest -q "${@:3}"
}

# There are two, because the lowest S3 driver needs a later fsspec, and the trainers a later client for the Hub.
# The byte that the "flip" test changes is one that the lowest pyarrow writes but no reader uses.
lowest core "core audio dask gcs hf http images msgpack plot tokenizers video" \
    tests/released tests/media tests/formats/test_contract.py tests/collate/test_values.py tests/run/test_threads.py \
    -k "not (flip and groups.parquet) and not remote_copy and not states_are_the_same"
lowest drivers "azure s3 lightning transformers trl" \
    tests/storage/test_contract.py tests/collate/test_causal_lm.py -k "not faulty"
