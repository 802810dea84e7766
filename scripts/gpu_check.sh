#!/usr/bin/env bash
# Check this machine's GPUs against its CPU, measure their speed, and write tables of the results.
# It uses the Python on PATH (or $PYTHON), so that a container's Transformer Engine and Apex count.
# --help lists the stages.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
probe='import importlib.metadata as m; [*map(m.version, ["megatron-core", "omegaconf", "transformers"])]'
if ! "$python" -c "$probe" 2>/dev/null; then
    echo "error: $python lacks megatron_ext's dependencies. Run: $python -m pip install ." >&2
    echo "docs/hardware.md says how to bring them to a machine without a network." >&2
    exit 2
fi
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

exec "$python" -m tests.gpu_check "$@"
