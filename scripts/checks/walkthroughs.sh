#!/usr/bin/env bash
# Run the README's and the walk-throughs' commands as they are written, in a fresh clone of HEAD.
# Usage: walkthroughs.sh NEW_FOLDER [PAGE...]. It downloads a model from the Hugging Face Hub.
set -euo pipefail

git clone --quiet "$(dirname "$0")/../.." "$1"
cd "$1"
pages=("${@:2}")
((${#pages[@]})) || pages=(README.md docs/walkthrough-*.md)
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH

for page in "${pages[@]}"; do
    started=$SECONDS
    # The tests are left to .ci/run.
    commands=$(awk '/^```/ { inside = ($0 == "```bash"); next } inside && !/^scripts\/test.sh/' "$page")
    bash -e -o pipefail -c "$commands"
    echo "== $page: every command has passed, in $((SECONDS - started)) s"
done
