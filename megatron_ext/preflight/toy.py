"""A cluster's command, shrunk to what a CPU runs in seconds, with its features kept."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import data_parallel_size
from megatron_ext.arguments.options import InToy
from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.data.blends import prefixes_of
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.launch.machine import Machine
from megatron_ext.preflight.cluster import rewritten
from megatron_ext.rules.layout import PIPELINE_SHAPES
from megatron_ext.rules.support import FUSED_WITH_TE_NORMS, NOT_IN_TORCH_LAYERS
from megatron_ext.rules.values import DATA_SOURCES

STEPS = 4
SAVED_STEP = 2
_LENGTH = 32
# These tables are for upstream's flags. Our own options have their toy values on their fields.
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
    "profile_step_start": 0,
    "profile_step_end": 1,
}
# Anything that is written somewhere, or sent to a service.
_OUTPUTS = re.compile(
    r"(wandb|one_logger|app_tag|otel|telemetry|ckpt_convert|dump|logits|non_persistent|save)_.*"
    r"|.*_(dir|directory|path|file|filename|save)|save|log_progress|enable_one_logger|.*otel.*"
)
_INPUTS = "vocab_file merge_file metadata_path"
_OF_THE_REAL_RUN = """
    load pretrained_checkpoint finetune ckpt_step use_checkpoint_args no_load_optim no_load_rng
    no_save_optim no_save_rng exit_on_missing_checkpoint train_samples train_full_dataset
    lr_decay_iters lr_decay_samples lr_warmup_samples lr_warmup_fraction lr_wsd_decay_samples
    exit_interval exit_duration_in_mins eval_global_batch_size eval_micro_batch_size
    start_eval_at_iter padded_vocab_size encoder_num_layers encoder_seq_length iterations_to_skip
    skip_train full_validation multiple_validation_sets validation_set_names
    dataloader_fast_cache_load num_workers dataloader_defer_npy_index_mmap
    phase_transition_iterations override_ckpt_iteration profile_ranks
    hierarchical_context_parallel_sizes cp_comm_type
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
    def __init__(
        self,
        command: Command,
        config: PretrainConfigContainer,
        scratch: Path,
        skips_files: bool,
        most: int,
    ) -> None:
        """`command` is fit for its cluster, and `config` is its. `most` limits the processes."""
        self.command = command
        self.args = command.args
        self.scratch = scratch
        self.skips_files = skips_files
        self.changes: dict[str, Any] = {}
        """By dest. `None` leaves a flag out."""
        self.untried: list[str] = []
        """What of the command this toy does not have."""
        self.base: dict[str, Any] | None = None
        """The further changes for a run that makes the model to start from, if one is needed."""
        self._drop_flags()
        self._shrink_sizes()
        self._choose_layout(most)
        self._choose_layers()
        self._choose_schedule()
        self._choose_data(config)
        for feature in command.active:
            feature.shrink(self)

    def words(self, more_changes: dict[str, Any]) -> list[str]:
        return rewritten(self.command, self.changes | more_changes | {"world_size": self.processes})

    def leave_out(self, dests: str) -> None:
        """Go without these flags, and say so if the real run has them."""
        for dest in filter(self.command.changed, dests.split()):
            self.untried.append(self.command.spell(dest))
            self.changes[dest] = None

    def start_from_a_base(self) -> None:
        """First train a plain GPT for one step, in place of the real run's pretrained model."""
        folder = str(self.scratch / "base.checkpoints")
        self.changes["pretrained_checkpoint"] = folder
        dests = ["pretrained_checkpoint", "training_task", *DATA_SOURCES, *RetentionOptions.facts()]
        for feature in self.command.active:
            dests += feature.dests()
        self.base = dict.fromkeys(dests) | {"mock_data": True, "eval_iters": 1}
        self.base |= {"save": folder, "save_interval": SAVED_STEP, "exit_interval": 1}

    def _drop_flags(self) -> None:
        command = self.command
        outputs = {dest for dest in command.actions if _OUTPUTS.fullmatch(dest)} - {
            *_INPUTS.split()
        }
        dropped = [dest for dest, facts in command.facts.items() if facts.toy is InToy.DROPPED]
        self.changes |= dict.fromkeys([*outputs, *dropped, *_OF_THE_REAL_RUN.split()])
        self.changes["enable_one_logger"] = False  # It is on by default.
        # The command's own validation may have turned one of these into another.
        for dest in filter(command.given, _NOT_TRIED.split()):
            self.untried.append(command.spell(dest))
            self.changes[dest] = None
        self.leave_out(_OF_THE_CLUSTER + NOT_IN_TORCH_LAYERS + FUSED_WITH_TE_NORMS)
        has_library = Machine(gpus=0, transformer_engine=False).has("emerging_optimizers")
        if self.args.optimizer not in ("adam", "sgd") and not has_library:
            self.leave_out("optimizer layer_wise_param_layout")

    def _shrink_sizes(self) -> None:
        ours = {dest: facts.toy for dest, facts in self.command.facts.items()}
        for dest, most in (_SIZES | ours).items():
            if isinstance(most, int) and self.command.given(dest):
                value = getattr(self.args, dest)
                self.changes[dest] = value and min(most, value)

    def _choose_layout(self, most: int) -> None:
        args = self.args
        real = {
            "tensor_model": args.tensor_model_parallel_size,
            "pipeline_model": args.pipeline_model_parallel_size,
            "expert_model": args.expert_model_parallel_size,
            "expert_tensor": args.expert_tensor_parallel_size if args.num_experts else 1,
            "context": args.context_parallel_size,
            "data": data_parallel_size(args),
        }
        sizes = dict.fromkeys(real, 1)
        for kind in (kind for kind in real if real[kind] > 1):
            if _processes(sizes | {kind: 2}) <= most:
                sizes[kind] = 2
            elif kind == "context" or _processes(sizes) == _processes(sizes | {kind: 2}) // 2:
                self.untried.append(
                    f"{kind.split('_model')[0].replace('_', ' ')} parallelism (--max-processes)"
                )
        self.processes = _processes(sizes)
        self.stages = sizes["pipeline_model"]
        self.replicas = self.processes // self.stages // sizes["tensor_model"] // sizes["context"]
        del sizes["data"]
        self.changes |= {f"{kind}_parallel_size": size for kind, size in sizes.items()}
        if not args.num_experts:
            self.changes["expert_tensor_parallel_size"] = None
        if args.num_distributed_optimizer_instances > 1:
            is_split = self.replicas % 2 == 0 and sizes["expert_model"] == 1
            self.changes["num_distributed_optimizer_instances"] = 2 if is_split else None
        if self.stages == 1:
            self.leave_out("overlap_param_gather_with_optimizer_step")

    def _choose_layers(self) -> None:
        args, changes = self.args, self.changes
        changes |= dict.fromkeys(PIPELINE_SHAPES.split())
        virtual = 2 if self.stages > 1 and args.virtual_pipeline_model_parallel_size else 1
        layers = max(2, self.stages * virtual)
        depths = min(2, args.mtp_num_layers or 0)
        if self.stages > 1 and args.pipeline_model_parallel_layout:
            changes["pipeline_model_parallel_layout"] = f"E{'|'.join('t' * layers)}{'m' * depths}L"
        elif virtual > 1:
            changes["num_virtual_stages_per_pipeline_rank"] = virtual
        elif self.stages > 1 and args.decoder_first_pipeline_num_layers:
            layers = 3
            changes["decoder_first_pipeline_num_layers"] = 1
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
        }

    def _choose_data(self, config: PretrainConfigContainer) -> None:
        changes = self.changes
        if not (
            self.skips_files or self.command.task.reads_corpora
        ):  # The task reads the real files.
            changes |= {dest: getattr(self.args, dest) for dest in DATA_SOURCES}
            return
        changes |= dict.fromkeys(DATA_SOURCES) | {"split": "2,1,1"}
        prefixes = prefixes_of(config.data.dataset)[:2]
        if self.skips_files:
            self.leave_out("fim_data")
            files = f"{_INPUTS} tokenizer_model eod_token special_tokens chat_template"
            changes |= dict.fromkeys(files.split()) | {"extra_vocab_size": None}
            changes |= {"tokenizer_type": "NullTokenizer", "vocab_size": 256, "mock_data": True}
        elif prefixes and "://" not in "".join(prefixes):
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
