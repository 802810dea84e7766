"""A cluster's command, shrunk to what a CPU runs in seconds, with its features kept."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from megatron_ext.arguments.command import Command
from megatron_ext.data.blends import prefixes_of
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.launch.machine import Machine
from megatron_ext.preflight.cluster import PIPELINE_SHAPES
from megatron_ext.rules.support import FUSED_WITH_TE_NORMS, NOT_IN_TORCH_LAYERS
from megatron_ext.rules.values import DATA_SOURCES

STEPS, SAVED_STEP = 4, 2
_LENGTH = 32
_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "ffn_hidden_size": 64,
    "num_experts": 4,
    "moe_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "moe_router_topk": 2,
    "moe_router_num_groups": 2,
    "moe_router_group_topk": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 8,
    "micro_batch_size": 2,
    "recompute_num_layers": 1,
    "lora_rank": 2,
    "retro_encoder_layers": 2,
    "predict_samples": 2,
    "predict_max_new_tokens": 4,
    "profile_step_start": 0,
    "profile_step_end": 1,
    "ema_start_step": 1,
    "ema_update_interval": 1,
}
# Anything that is written somewhere, or sent to a service.
_OUTPUTS = re.compile(
    r"(wandb|one_logger|app_tag|otel|telemetry|ckpt_convert|dump|logits|non_persistent|save)_.*"
    r"|.*_(dir|directory|path|file|filename|save)|save|log_progress|enable_one_logger|.*otel.*"
)
_INPUTS = "vocab_file merge_file metadata_path"
_OF_THE_REAL_RUN = """
    load pretrained_checkpoint finetune ckpt_step auto_resume use_checkpoint_args no_load_optim
    no_load_rng no_save_optim no_save_rng exit_on_missing_checkpoint lora_load base_checkpoint
    ema_seed_checkpoint use_ema train_samples train_epochs train_full_dataset lr_decay_iters
    lr_decay_samples lr_warmup_samples lr_warmup_fraction lr_wsd_decay_samples exit_interval
    exit_duration_in_mins eval_global_batch_size eval_micro_batch_size start_eval_at_iter
    padded_vocab_size encoder_num_layers encoder_seq_length skip_batches iterations_to_skip
    skip_train full_validation multiple_validation_sets validation_set_names retro_layers
    retro_cyclic_train_iters patience heartbeat_timeout dataloader_fast_cache_load num_workers
    dataloader_defer_npy_index_mmap phase_transition_iterations override_ckpt_iteration
    profile_ranks hierarchical_context_parallel_sizes cp_comm_type
"""
_NOT_TRIED = """
    rampup_batch_size step_batch_size_schedule moe_use_upcycling freeze_all_layers
    defer_embedding_wgrad_compute wgrad_deferral_limit
"""
# These talk to a service of the cluster's, or need a folder that the toy does not have.
_OF_THE_CLUSTER = """
    adlr_autoresume enable_ft_package calc_ft_timeouts run_workload_inspector_server async_save
    replication replication_jump replication_factor ckpt_pg_tensors_cache_create
    non_persistent_ckpt_type
"""


class Toy:
    def __init__(self, command: Command, scratch: Path, skip_files: bool, most: int) -> None:
        """`command` has been judged for its cluster. `most` limits the processes."""
        self.command, self.args, self.scratch = command, command.args, scratch
        self.untried: list[str] = []
        """What of the command this toy does not have."""
        outputs = [d for d in command.actions if _OUTPUTS.fullmatch(d) and d not in _INPUTS.split()]
        self.changes: dict[str, Any] = dict.fromkeys(outputs + _OF_THE_REAL_RUN.split())
        self._leave_out(f"{_NOT_TRIED} logits_save_directory logits_load_directory")
        self.changes["enable_one_logger"] = False  # It is on by default.
        self._leave_out(_OF_THE_CLUSTER)
        self._leave_out(NOT_IN_TORCH_LAYERS + FUSED_WITH_TE_NORMS)
        if self.args.optimizer not in ("adam", "sgd") and not Machine(0, False).has(
            "emerging_optimizers"
        ):
            self._leave_out("optimizer layer_wise_param_layout")
        for dest in filter(command.given, _SIZES):
            self.changes[dest] = min(_SIZES[dest], getattr(self.args, dest) or 0) or (
                0 if "start" in dest else None
            )
        self._choose_layout(most)
        self._choose_layers()
        self._choose_schedule()
        self._choose_data(skip_files)

    def _leave_out(self, dests: str) -> None:
        for dest in filter(self.command.given, dests.split()):
            if dest not in _NOT_TRIED.split() and not self.command.changed(dest):
                continue
            self.untried.append(self.command.spell(dest))
            self.changes[dest] = None

    def _choose_layout(self, most: int) -> None:
        args = self.args
        model = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
        real = {
            "tensor_model": args.tensor_model_parallel_size,
            "pipeline_model": args.pipeline_model_parallel_size,
            "expert_model": args.expert_model_parallel_size,
            "expert_tensor": args.expert_tensor_parallel_size if args.num_experts else 1,
            "context": args.context_parallel_size,
            "data": args.world_size // model // args.context_parallel_size,
        }
        sizes = dict.fromkeys(real, 1)
        for kind in (kind for kind in real if real[kind] > 1):
            if _processes(sizes | {kind: 2}) <= most:
                sizes[kind] = 2
            elif kind == "context" or _processes(sizes) == _processes(sizes | {kind: 2}) // 2:
                self.untried.append(
                    f"{kind.split('_model')[0].replace('_', ' ')} parallelism (--max-processes)"
                )
        self.processes, self.stages = _processes(sizes), sizes["pipeline_model"]
        self.replicas = self.processes // self.stages // sizes["tensor_model"] // sizes["context"]
        del sizes["data"]
        self.changes |= {f"{kind}_parallel_size": size for kind, size in sizes.items()}
        if not args.num_experts:
            self.changes["expert_tensor_parallel_size"] = None
        if args.num_distributed_optimizer_instances > 1:
            is_split = self.replicas % 2 == 0 and sizes["expert_model"] == 1
            self.changes["num_distributed_optimizer_instances"] = 2 if is_split else None
        if self.stages == 1:
            self._leave_out("overlap_param_gather_with_optimizer_step")

    def _choose_layers(self) -> None:
        args, changes = self.args, self.changes
        changes |= dict.fromkeys(PIPELINE_SHAPES.split())
        virtual = 2 if self.stages > 1 and args.virtual_pipeline_model_parallel_size else 1
        layers, depths = max(2, self.stages * virtual), min(2, args.mtp_num_layers or 0)
        if self.stages > 1 and args.pipeline_model_parallel_layout:
            changes["pipeline_model_parallel_layout"] = f"E{'|'.join('t' * layers)}{'m' * depths}L"
        elif virtual > 1:
            changes["num_virtual_stages_per_pipeline_rank"] = virtual
        elif self.stages > 1 and args.decoder_first_pipeline_num_layers:
            layers, changes["decoder_first_pipeline_num_layers"] = 3, 1
        changes["num_layers"] = layers
        for dest in filter(self.command.given, ("mtp_num_layers", "num_nextn_predict_layers")):
            changes[dest] = depths
        for dest in ("moe_layer_freq", "no_rope_freq", "window_attn_skip_freq"):
            pattern = getattr(args, dest)
            if self.command.changed(dest):
                kinds = sorted(set(pattern)) if isinstance(pattern, list) else [0, 1]
                changes[dest] = kinds[:1] + kinds[-1:] * (layers - 1)
        if args.window_size:
            changes["window_size"] = (8, 0)
        if args.group_query_attention:
            changes["num_query_groups"] = min(2, args.num_query_groups)
        if args.retro_add_retriever:
            changes["retro_chunk_length"] = 8

    def _choose_schedule(self) -> None:
        args = self.args
        batch = self.changes.get("micro_batch_size") or args.micro_batch_size
        self.changes |= {
            "seq_length": _LENGTH,
            "max_position_embeddings": _LENGTH,
            "global_batch_size": 2 * batch * self.replicas,
            "train_iters": STEPS,
            "lr_warmup_iters": 1,
            "lr_wsd_decay_iters": 1 if args.lr_decay_style == "WSD" else None,
            "eval_interval": SAVED_STEP,
            "eval_iters": 1,
            "log_interval": 1,
            "device": "cpu",
            "compile": False,
            "distributed_timeout_minutes": 2,
            "data_cache_path": str(self.scratch / "cache"),
            "metrics_file": str(self.scratch / "metrics.jsonl"),
            "tensorboard_dir": args.tensorboard_dir and str(self.scratch / "tensorboard"),
            "profile_dir": str(self.scratch / "profile") if args.profile else None,
        }

    def _choose_data(self, skip_files: bool) -> None:
        args, changes = self.args, self.changes
        if args.sft and not skip_files:
            changes |= {dest: getattr(args, dest) for dest in DATA_SOURCES}
            changes["truncation_strategy"] = "left"
            return
        changes |= dict.fromkeys(DATA_SOURCES) | {"split": "2,1,1"}
        if skip_files:
            self._leave_out("fim_data predict_with_generate")
            files = f"{_INPUTS} tokenizer_model eod_token special_tokens chat_template"
            changes |= dict.fromkeys(files.split()) | {"extra_vocab_size": None}
            changes |= {"tokenizer_type": "NullTokenizer", "vocab_size": 256}
        elif args.retro_project_dir:
            names = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size")
            changes |= {dest: getattr(args, dest) for dest in names}
        prefixes = [] if skip_files else prefixes_of(self.command.final.data.dataset)[:2]
        if args.retro_add_retriever and prefixes:
            self.untried.append("the Retro project's samples and neighbours")
        if prefixes and not args.retro_add_retriever and "://" not in "".join(prefixes):
            excerpts = (_excerpt(p, self.scratch / f"data{n}") for n, p in enumerate(prefixes))
            changes["data_path"] = [word for prefix in excerpts for word in ("1", prefix)]
        else:
            changes["mock_data"] = True


def _processes(sizes: dict[str, int]) -> int:
    dense = sizes["tensor_model"] * sizes["context"] * sizes["data"]
    return sizes["pipeline_model"] * math.lcm(dense, sizes["expert_model"] * sizes["expert_tensor"])


def _excerpt(prefix: str, copy: Path) -> str:
    """Indexing the whole of a large corpus for such short samples would take hours."""
    corpus = Corpus(without_suffix(prefix))
    builder = IndexedDatasetBuilder(f"{copy}.bin", dtype=corpus.dtype.type)
    for document in np.resize(corpus.read(0, 4096), (16, 256)):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{copy}.idx")
    return str(copy)
