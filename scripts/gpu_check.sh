#!/usr/bin/env bash
# Run the parity matrix and the benchmark on this node's GPUs, and print tables for docs/hardware.md.
# It uses the Python on PATH (or $PYTHON), so that a container's Transformer Engine and Apex count.
# Arguments go to the parity matrix; --help lists them.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
if ! "$python" -c 'import importlib.metadata as m; m.version("megatron-core"), m.version("transformers")' 2>/dev/null; then
    echo "error: $python lacks megatron_ext's dependencies. Run: $python -m pip install ." >&2
    exit 2
fi
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

status=0
"$python" -m tests.harness.parity_report "$@" || status=$?
if ((status > 1)) || [[ " $* " =~ \ (-h|--help|--no-benchmark)\  ]]; then
    exit "$status"
fi
"$python" scripts/benchmark.py
exit "$status"
