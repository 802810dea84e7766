"""A cluster's command, shrunk to what a CPU runs in seconds, with its features kept."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import InToy
from megatron_ext.arguments.run_options import RetentionOptions
from megatron_ext.data.blends import prefixes_of
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.preflight.cluster import rewritten
from megatron_ext.preflight.toy_layouts import SIZE_DESTS, Layout, kinds_of
from megatron_ext.rules.layout import LAYER_PATTERNS, PIPELINE_SHAPES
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
"""
_NOT_TRIED = """
    rampup_batch_size step_batch_size_schedule moe_use_upcycling freeze_all_layers
    defer_embedding_wgrad_compute wgrad_deferral_limit hierarchical_context_parallel_sizes
    error_injection_rate error_injection_type ckpt_convert_format fake_process_group
    load_main_params_from_ckpt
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
        layout: Layout,
    ) -> None:
        """`command` is fit for its cluster, and `config` is its."""
        self.command = command
        self.args = command.args
        self.scratch = scratch
        self.skips_files = skips_files
        self.layout = layout
        self.processes = layout.processes
        self.stages = layout.size("pipeline")
        is_interleaved = self.stages > 1 and self.args.virtual_pipeline_model_parallel_size
        self.chunks = self.stages * (2 if is_interleaved else 1)
        """The parts of the model, over all stages."""
        self.can_save = True
        self.changes: dict[str, Any] = {}
        """By dest. `None` leaves a flag out."""
        self.untried: list[str] = []
        """What of the command this toy does not have."""
        self.base: dict[str, Any] | None = None
        """The further changes for a run that makes the model to start from, if one is needed."""
        self._drop_flags()
        self._shrink_sizes()
        self._choose_layout()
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

    def go_without_saving(self, circumstance: str) -> None:
        self.can_save = False
        self.untried.append(f"saving and resuming {circumstance}")

    def start_from_a_base(self) -> None:
        """First train a plain GPT for one step, in place of the real run's pretrained model."""
        folder = str(self.scratch / "base.checkpoints")
        self.changes["pretrained_checkpoint"] = folder
        dests = [
            "pretrained_checkpoint",
            "megatron_ext_task",
            *DATA_SOURCES,
            *RetentionOptions.facts(),
        ]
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
        self.leave_out("megatron_fsdp_version")  # The second asks for a real GPU.

    def _shrink_sizes(self) -> None:
        ours = {dest: facts.toy for dest, facts in self.command.facts.items()}
        for dest, most in (_SIZES | ours).items():
            if isinstance(most, int) and self.command.given(dest):
                value = getattr(self.args, dest)
                self.changes[dest] = value and min(most, value)

    def _choose_layout(self) -> None:
        args, layout = self.args, self.layout
        for kind in kinds_of(args):
            if kind not in layout.kinds:
                self.untried.append(f"{kind} parallelism (--max-processes)")
        self.changes |= {dest: layout.size(kind) for kind, dest in SIZE_DESTS.items()}
        if not args.num_experts:
            self.changes["expert_tensor_parallel_size"] = None
        if args.num_distributed_optimizer_instances > 1 and "data" in layout.kinds:
            self.changes["num_distributed_optimizer_instances"] = 2
        else:
            self.leave_out("num_distributed_optimizer_instances")
        if "context" not in layout.kinds or args.cp_comm_type != ["a2a"]:
            self.leave_out("cp_comm_type")  # A CPU has no ring, and gathers instead.
        if "tensor" not in layout.kinds:
            self.leave_out("distribute_saved_activations")
        if self.stages == 1:
            self.leave_out("overlap_param_gather_with_optimizer_step")

    def _choose_layers(self) -> None:
        args, changes = self.args, self.changes
        changes |= dict.fromkeys(PIPELINE_SHAPES.split())
        depths = min(2, args.mtp_num_layers or 0)
        self.set_layers(self._share_layers(depths) if self.stages > 1 else 2)
        for dest in filter(self.command.given, ("mtp_num_layers", "num_nextn_predict_layers")):
            changes[dest] = depths
        if args.window_size:
            changes["window_size"] = (8, 0)
        if args.group_query_attention:
            changes["num_query_groups"] = min(2, args.num_query_groups)

    def _share_layers(self, depths: int) -> int:
        """Among the stages, in the real run's manner. Returns how many layers that takes."""
        args, changes = self.args, self.changes
        if args.pipeline_model_parallel_layout:
            layers = "|".join("t" * self.chunks)
            changes["pipeline_model_parallel_layout"] = f"E{layers}{'m' * depths}L"
            return self.chunks
        virtual = self.chunks // self.stages
        if virtual > 1:
            changes["num_virtual_stages_per_pipeline_rank"] = virtual
        for dest in ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"):
            if getattr(args, dest):  # The other stage gets twice as many.
                changes[dest] = virtual
                return 3 * virtual
        ends = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
        if counted := [dest for dest in ends if getattr(args, dest)]:
            changes |= dict.fromkeys(counted, True)
            return 2 * self.chunks - len(counted)
        return self.chunks

    def set_layers(self, layers: int) -> None:
        """Also fits the flags that have a value for each layer."""
        self.changes["num_layers"] = layers
        for dest in filter(self.command.changed, LAYER_PATTERNS):
            pattern = getattr(self.args, dest)
            kinds = sorted(set(pattern)) if isinstance(pattern, list) else [0, 1]
            self.changes[dest] = kinds[:1] + kinds[-1:] * (layers - 1)

    def _choose_schedule(self) -> None:
        args = self.args
        batch = self.changes.get("micro_batch_size") or args.micro_batch_size
        self.changes |= {
            "seq_length": _LENGTH,
            "max_position_embeddings": _LENGTH,
            "global_batch_size": 2 * batch * self.layout.replicas,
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
            # Mock conversations are padded, and the default of -1 is no row of the embedding.
            changes["null_tokenizer_pad_id"] = 0 if self.command.task.packs_documents else None
            changes["null_tokenizer_eod_id"] = None
        elif prefixes and "://" not in "".join(prefixes):
            excerpts = (_excerpt(p, self.scratch / f"data{n}") for n, p in enumerate(prefixes))
            changes["data_path"] = [word for prefix in excerpts for word in ("1", prefix)]
        else:
            changes["mock_data"] = True


def _excerpt(prefix: str, copy: Path) -> str:
    """Indexing the whole of a large corpus for such short samples would take hours."""
    corpus = Corpus(without_suffix(prefix))
    builder = IndexedDatasetBuilder(f"{copy}.bin", dtype=corpus.dtype.type)
    for document in np.resize(corpus.read(0, 4096), (16, 256)):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{copy}.idx")
    return str(copy)
