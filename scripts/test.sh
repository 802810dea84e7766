#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest. A first --quick leaves out the slow tests.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
if [[ ${1:-} == --quick ]]; then
    set -- -m "not slow" "${@:2}"
fi
# Tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile our code again.
.venv/bin/python -m compileall -q megatron_ext
# Two processes with one thread each: most tests are too small to use more.
# In their own order, since xdist would leave the files with a few long tests for last.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"
