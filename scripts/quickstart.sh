#!/usr/bin/env bash
# Set up, tokenize Python's own documentation, train a small GPT on it, and print a sample.
# Arguments are added to the training flags. Running it again continues from the last checkpoint.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
PATH=$PWD/.venv/bin:$PATH
run=runs/quickstart
tokenizer=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$run/tokenizer")

if [[ ! -f $run/docs_text_document.idx ]]; then
    mkdir -p "$run"
    python scripts/setup/python_docs.py >"$run/docs.jsonl"
    megatron-ext train-tokenizer --input "$run/docs.jsonl" --output "$run/tokenizer" \
        --vocab-size 4096 --overwrite
    megatron-ext preprocess --input "$run/docs.jsonl" --output-prefix "$run/docs" \
        "${tokenizer[@]}" --append-eod
fi

python pretrain_gpt.py \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --swiglu --normalization RMSNorm \
    --position-embedding-type rope --disable-bias-linear --attention-dropout 0 \
    --seq-length 128 --max-position-embeddings 128 --micro-batch-size 16 \
    --train-iters 300 --lr 3e-3 --lr-warmup-iters 100 --lr-decay-style cosine \
    --data-path "$run/docs_text_document" --split 95,5,0 "${tokenizer[@]}" \
    --log-interval 20 --eval-interval 20 --eval-iters 2 --tensorboard-dir "$run/tensorboard" \
    --save "$run/checkpoints" --load "$run/checkpoints" --save-interval 100 "$@"

prompt="A class definition"
sample=$(megatron-ext generate --load "$run/checkpoints" --prompt "$prompt" \
    --max-new-tokens 48 --temperature 0.7)
printf 'The model is in %s. A sample:\n\n%s\n' "$run/checkpoints" "$prompt$sample"
