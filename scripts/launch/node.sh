#!/usr/bin/env bash
# Train on this machine, with one process for each GPU, or one in all if it has none.
#
#   node.sh [TORCHRUN_OPTIONS --] RECIPE [FLAGS]
#   node.sh --nproc-per-node 4 -- llama3-8b --data-path corpus
set -euo pipefail
# shellcheck source=scripts/launch/common.sh
source "$(dirname "$0")/common.sh"
read_words "$@"
require_python

# torchrun's own store listens on every interface, which a job on one node has no need of.
meeting=(--rdzv-backend c10d --rdzv-conf store_type=file --local-addr 127.0.0.1)
processes=
for option in ${options[@]+"${options[@]}"}; do
    case $option in
    --nnodes* | --rdzv* | --master* | --standalone) meeting=() ;;
    --nproc*) processes=given ;;
    esac
done
if ((${#meeting[@]})); then
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    options+=("${meeting[@]}")
fi
if [[ -z $processes ]]; then
    gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
    options+=(--nproc-per-node "$((gpus ? gpus : 1))")
fi

# torchrun reads each word as a template, in which $$ stands for a dollar sign.
exec "$python" -m torch.distributed.run "${options[@]}" -- "${train[@]//\$/\$\$}"
