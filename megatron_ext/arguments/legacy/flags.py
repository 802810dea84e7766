"""What became of the flags and choices that megatron-core 0.21 no longer has.

Each row gives the minor number of the last release that had it: 9 for anything before 0.10, and
`None` for what belongs to a fork.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Release = tuple[int, int]


@dataclass(frozen=True)
class FlagMigration:
    kind: Literal["renamed", "dropped", "gone"]
    text: str
    """The new words, where `{}` stands for the old values; or the reason; or the way out."""
    last_release: Release | None


def _rows(
    kind: Literal["renamed", "dropped", "gone"], *rows: tuple
) -> Iterator[tuple[str, FlagMigration]]:
    for names, minor, text in rows:
        release = None if minor is None else (0, minor)
        for name in names.split():
            yield "--" + name, FlagMigration(kind, text, release)


_NOT_GPT = "it never affected GPT training"
_DEFAULT = "that is now the default"

# A key is a flag, or `flag=value` for one use of it, which is looked up first. `*` is any value.
MIGRATIONS = dict(
    [
        *_rows(
            "renamed",
            ("create-all-gather-group", 19, "--create-separate-param-all-gather-groups"),
            ("disable-ckpt-fully-parallel-save", 16, "--no-ckpt-fully-parallel-save"),
            ("hybrid-context-parallel", 19, "--dynamic-context-parallel"),
            ("keep-fp8-transpose-cache-when-using-custom-fsdp", 13, "--keep-fp8-transpose-cache"),
            ("muon-use-nesterov", 17, "--muon-nesterov"),
            ("no-use-layer-wise-param-layout", 19, "--layer-wise-param-layout compact"),
            ("no-weight-decay-cond-type", 19, "--apply-wd-to-qk-layernorm"),
            ("s3-cache-path", 12, "--object-storage-cache-path {}"),
            ("tiktoken-special-tokens", 17, "--tokenizer-special-tokens {}"),
            ("use-custom-fsdp", 13, "--use-megatron-fsdp"),
            ("async-strategy=mcore", 19, "--async-strategy nvrx"),
            ("moe-token-dispatcher-type=alltoall_seq", 12, "--moe-token-dispatcher-type alltoall"),
            ("lazy-mpu-init=*", 16, "--lazy-mpu-init"),
            ("layernorm-epsilon", 9, "--norm-epsilon {}"),
            ("activations-checkpoint-method", 9, "--recompute-method {}"),
            ("activations-checkpoint-num-layers", 9, "--recompute-num-layers {}"),
            ("checkpoint-num-layers", 9, "--recompute-num-layers {}"),
            ("distribute-checkpointed-activations", 9, "--distribute-saved-activations"),
            ("fp8-e4m3", 9, "--fp8-format e4m3"),
            ("fp8-hybrid", 9, "--fp8-format hybrid"),
            ("no-delay-grad-reduce", 9, "--no-align-grad-reduce"),
            ("grpo-default-temperature", 15, "--rl-default-temperature {}"),
            ("grpo-default-top-p", 15, "--rl-default-top-p {}"),
            ("inference-max-batch-size", 16, "--inference-max-requests {}"),
        ),
        *_rows(
            "dropped",
            ("use-mpi", None, "ranks are taken from mpirun without it"),
            ("use-legacy-models", 17, "the same architecture is built as a Megatron-core model"),
            ("legacy-tokenizer", 16, "only the new tokenizers are left; check the vocabulary size"),
            ("moe-extended-tp", 16, "it was already ignored; see --expert-tensor-parallel-size"),
            ("moe-use-legacy-grouped-gemm", 16, "experts use the current grouped GEMM"),
            ("moe-ncclep-static-shape logits-load-prefetch-factor", 19, "it only tuned speed"),
            ("no-scatter-gather-tensors-in-pipeline", 17, "it was already ignored"),
            ("no-async-tensor-model-parallel-allreduce", 16, "it was already ignored"),
            ("disable-async-tensor-model-parallel-allreduce", 16, "it was already ignored"),
            ("disable-stream-ckpt-dequant no-stream-ckpt-dequant", 19, _DEFAULT),
            ("tokenizer-hf-include-special-tokens tokenizer-hf-use-fast", 17, _DEFAULT),
            ("high-priority-stream-groups=", 16, _DEFAULT),
            ("recompute-modules=", 15, _DEFAULT),
            ("rampup-batch-size=", 15, _DEFAULT),
            ("encoder-pipeline-model-parallel-size=0", 13, _DEFAULT),
            ("encoder-tensor-model-parallel-size=0", 13, _DEFAULT),
            ("hybrid-attention-ratio=0 hybrid-attention-ratio=0.0", 16, _DEFAULT),
            ("hybrid-mlp-ratio=0 hybrid-mlp-ratio=0.0", 16, _DEFAULT),
            ("no-query-key-layer-scaling overlap-p2p-communication", 9, _DEFAULT),
            ("delay-param-gather", 9, _DEFAULT),
            ("data-impl DDP-impl no-contiguous-buffers-in-local-ddp", 9, "only one kind is left"),
            ("log-batch-size-to-tensorboard", 9, "the batch size is always logged"),
            ("pipeline-model-parallel-split-rank", 13, _NOT_GPT),
            ("retriever-seq-length", 15, _NOT_GPT),
            (
                "bert-load biencoder-projection-dim biencoder-shared-query-context-model "
                "block-data-path embedding-path evidence-data-path ict-head-size ict-load "
                "indexer-batch-size indexer-log-interval query-in-block-prob "
                "retriever-report-topk-accuracies retriever-score-scaling titles-data-path "
                "use-one-sent-docs inference-disable-ep-consensus "
                "no-inference-disable-ep-consensus "
                "rl-offload-inference-model-weights-when-idle rl-consumption-granularity=R "
                "no-rl-offload-inference-model-weights-when-idle",
                19,
                _NOT_GPT,
            ),
            (
                "rl-generation-batch-size rl-num-parallel-generation-batches "
                "rl-num-parallel-generations rl-parallel-generation-tasks "
                "inference-dynamic-batching-prefix-caching-coordinator-policy=round_robin",
                18,
                _NOT_GPT,
            ),
            (
                "inference-dynamic-batching-cuda-graph-max-tokens "
                "inference-grouped-gemm-backend=auto inference-grouped-gemm-backend=te",
                17,
                _NOT_GPT,
            ),
            (
                "disable-chunked-prefill langrl-external-server no-langrl-external-server "
                "langrl-inference-server-conversation-template langrl-inference-server-type "
                "rl-offload-kv-cache-during-training no-rl-offload-kv-cache-during-training "
                "rl-remove-kv-cache-during-training no-rl-remove-kv-cache-during-training "
                "rl-reset-cuda-graphs no-rl-reset-cuda-graphs",
                16,
                _NOT_GPT,
            ),
            (
                "inference-dynamic-batching-buffer-guaranteed-fraction "
                "inference-dynamic-batching-buffer-overflow-factor rl-sequence-packing-bin-size "
                "inference-dynamic-batching-max-requests-override "
                "inference-dynamic-batching-max-tokens-override "
                "rl-calculate-intra-group-similarity no-rl-calculate-intra-group-similarity",
                15,
                _NOT_GPT,
            ),
            ("inference-dynamic-batching-chunk-size", 14, _NOT_GPT),
        ),
        *_rows(
            "gone",
            (
                "ckpt-format=zarr ckpt-convert-format=zarr",
                15,
                "Use torch_dist. megatron-core 0.15 converts old checkpoints to it with "
                "--ckpt-convert-format torch_dist.",
            ),
            (
                "encoder-pipeline-model-parallel-size encoder-tensor-model-parallel-size",
                13,
                "A GPT has no encoder. Leave it out.",
            ),
            (
                "kitchen-config-file kitchen-recipe-number",
                14,
                "It exists only where NVIDIA's kitchen library is installed.",
            ),
            ("load-model-opt-format", 14, "ModelOpt checkpoints need Megatron-LM's own script."),
            (
                "renormalize-blend-weights",
                10,
                "Leave it out. The weights are then used as given, which can alter the blend.",
            ),
            (
                "standalone-embedding-stage",
                10,
                "Give it a stage with --pipeline-model-parallel-layout, as in 'E|tt|ttL'.",
            ),
            ("moe-token-dropping", 9, "Use --moe-expert-capacity-factor."),
            (
                "deepspeed deepspeed-config zero-stage deepspeed-activation-checkpointing",
                None,
                "It belongs to Megatron-DeepSpeed. For ZeRO, use --use-distributed-optimizer or "
                "--use-megatron-fsdp.",
            ),
        ),
    ]
)


def migration_of(flag: str, values: tuple[str, ...], still_exists: bool) -> FlagMigration | None:
    keys = [f"{flag}={' '.join(values)}"]
    if values:
        keys.append(f"{flag}=*")
    if not still_exists:
        keys.append(flag)
    return next((MIGRATIONS[key] for key in keys if key in MIGRATIONS), None)
