"""Cluster commands that use only upstream's current flags."""

_SCHEDULE = """
    --micro-batch-size 1 --global-batch-size 256 --train-iters 1000 --lr 3e-4 --min-lr 3e-5
    --lr-decay-style cosine --data-path 0.7 web 0.3 code --split 98,2,0 --save out
    --save-interval 100 --eval-interval 100
"""
_LLAMA = """
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --swiglu
    --group-query-attention --num-query-groups 8 --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --rotary-base 500000 --untie-embeddings-and-output-weights
    --seq-length 8192 --max-position-embeddings 8192 --bf16 --tokenizer-type HuggingFaceTokenizer
    --tokenizer-model tokenizer --use-distributed-optimizer --overlap-grad-reduce
"""
UPSTREAM_COMMANDS = {
    "gpt3": f"""
        {_SCHEDULE} --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048
        --max-position-embeddings 2048 --tensor-model-parallel-size 8 --fp16
        --pipeline-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 2
        --tokenizer-type GPT2BPETokenizer --vocab-file vocab.json --merge-file merges.txt
    """,
    "llama": f"""
        {_SCHEDULE} {_LLAMA} --tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap
        --context-parallel-size 2 --fp8-format hybrid --overlap-param-gather
    """,
    "moe": f"""
        {_SCHEDULE} {_LLAMA} --num-experts 8 --expert-model-parallel-size 8 --moe-grouped-gemm
        --moe-permute-fusion --moe-aux-loss-coeff 1e-2 --pipeline-model-parallel-size 4
        --mtp-num-layers 1 --transformer-impl transformer_engine --distributed-backend nccl
    """,
}
