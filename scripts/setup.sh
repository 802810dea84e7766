#!/usr/bin/env bash
# Make .venv and install megatron_ext into it. Does nothing if that is already up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(cat pyproject.toml constraints.txt scripts/setup.sh <(pwd) | cksum)
if [[ -x .venv/bin/python && $(cat .venv/installed 2>/dev/null) == "$wanted" ]]; then
    exit 0
fi

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; }

find_python() {
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} python3.12 python3.13 python3.14 python3 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
        if is_new_enough "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    cat >&2 <<'MESSAGE'
error: megatron-core 0.21 needs Python 3.12 or later, and none was found. Get it with one of
  apt install python3.12 python3.12-venv python3.12-dev
  uv python install 3.12
  conda create -n megatron python=3.12
and run this again, with PYTHON=/path/to/python if it is not on PATH.
MESSAGE
    return 2
}

if ! is_new_enough .venv/bin/python || ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv --clear .venv
fi

echo "Installing into .venv. torch is a download of several GB."
packages=(--constraint constraints.txt --editable '.[dev,benchmarks,formats,mlflow,muon,plot,retro,serve,ui,wandb]')
# uv is much faster, and pip knows more ways to reach a site's package index.
# Without bytecode, importing Megatron takes three times as long.
if ! { .venv/bin/python -m pip install --quiet uv 2>/dev/null &&
    .venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode "${packages[@]}"; }; then
    .venv/bin/python -m pip install "${packages[@]}"
fi
# Transformer Engine's Python, for tests/te_on_cpu. On the path, it would break Megatron's import.
rm -rf .venv/te
.venv/bin/python -m pip install --quiet --no-deps --target .venv/te \
    --constraint constraints.txt transformer-engine
echo "$wanted" >.venv/installed
