"""What `--lora-targets` and `--lora-modules-to-save` name in a model."""

from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from megatron_ext.arguments.command import Command
from megatron_ext.rules.support import has_delta_net

DEFAULT_TARGETS = ("q", "k", "v", "o", "fc1", "fc2")
TARGETS = (*DEFAULT_TARGETS, "experts", "shared_experts")
TABLES = {"embedding": "embedding.word_embeddings.weight", "head": "output_layer.weight"}
"""The weights that can be trained in full."""

_TARGETS_OF_PARTS = {
    "gate": {"fc1"},
    "q_down": {"q"},
    "q_up": {"q"},
    "kv_down": {"k", "v"},
    "kv_up": {"k", "v"},
}
# These compute a linear without calling its module, or lay out its rows or tokens otherwise.
_NOT_WITH_LATENTS = "mla_down_proj_fusion"
_NOT_WITH_EXPERTS = """
    moe_use_grouped_tensor moe_single_grouped_weight moe_virtual_expert_load_balance
    moe_mlp_glu_interleave_size moe_paged_stash fine_grained_activation_offloading
    overlap_moe_expert_parallel_comm cuda_graph_impl
"""
_NOT_WITH_SHARED_EXPERTS = """
    moe_shared_expert_overlap moe_shared_expert_glu_interleave_size
    use_grouped_gemm_for_shared_expert overlap_moe_expert_parallel_comm
"""


class Place(NamedTuple):
    """One part of one linear in the whole model."""

    layer: int
    """From 0."""
    scope: str
    """Empty, or the MLP of a mixture that has it: `shared_experts`, or one such as `experts.3`."""
    part: str

    @property
    def is_routed(self) -> bool:
        return self.scope.startswith("experts.")

    @property
    def targets(self) -> set[str]:
        if self.scope:
            return {self.scope.partition(".")[0]}
        return _TARGETS_OF_PARTS.get(self.part, {self.part})


def has_unusual_experts(model: Namespace) -> bool:
    """transformers stacks those of gpt-oss and Nemotron otherwise than our PEFT files have them."""
    return bool(model.quick_geglu or model.hybrid_layer_pattern)


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def linear_parts(is_gated: bool, queries_per_group: int) -> dict[str, dict[str, int]]:
    """For each linear that can be adapted, the relative sizes of its parts."""
    return {
        "qkv": {"q": queries_per_group, "k": 1, "v": 1},
        "q_proj": {"q": 1},
        "q_down_proj": {"q_down": 1},
        "q_up_proj": {"q_up": 1},
        "kv_down_proj": {"kv_down": 1},
        "kv_up_proj": {"kv_up": 1},
        "proj": {"o": 1},
        "fc1": {"gate": 1, "fc1": 1} if is_gated else {"fc1": 1},
        "fc2": {"fc2": 1},
    }


def target_problems(command: Command) -> Iterator[str]:
    args = command.args
    targets = set(args.lora_targets)
    flag = command.spell("lora_targets")
    if not has_delta_net(args):
        yield from command.refusing("experimental_attention_variant", "LoRA")
    if targets & {"q", "k", "v"}:
        yield from _attention_problems(command, targets)
    pattern = args.hybrid_layer_pattern
    if pattern and targets <= {"q", "k", "v", "o"} and not set(pattern) & set("*+"):
        yield f"{flag}: this hybrid model has no attention."
    if targets <= {"fc1", "fc2"} and not _has_dense_layers(args):
        yield f"{flag}: all MLPs are experts. Use --lora-targets experts."
    if "experts" in targets:
        if not args.num_experts:
            yield f"{flag}: this model has no experts."
        yield from command.refusing(_NOT_WITH_EXPERTS, "LoRA on experts")
    if "shared_experts" in targets:
        if not (args.num_experts and args.moe_shared_expert_intermediate_size):
            yield f"{flag}: this model has no shared experts."
        yield from command.refusing(_NOT_WITH_SHARED_EXPERTS, "LoRA on shared experts")
    is_tied = not args.untie_embeddings_and_output_weights
    if is_tied and len(set(args.lora_modules_to_save or ())) == 1:
        yield (
            f"{command.spell('lora_modules_to_save')}: this model's embedding and head are one "
            "weight, so they can only be trained together. Name both."
        )


def _attention_problems(command: Command, targets: set[str]) -> Iterator[str]:
    args = command.args
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    if args.multi_latent_attention:
        yield from command.refusing(_NOT_WITH_LATENTS, "LoRA on latent attention")
        if len(targets & {"k", "v"}) == 1:
            yield (
                f"{command.spell('lora_targets')}: latent attention makes keys and values with "
                "the same projections. Name both k and v, or neither."
            )
    elif groups and groups < args.tensor_model_parallel_size:
        yield "LoRA on q, k or v needs a query group for each tensor-parallel rank."


def target_notices(args: Namespace) -> Iterator[str]:
    if has_delta_net(args) or set(args.hybrid_layer_pattern or "") & set("MGK"):
        yield "the recurrent layers get no adapters: q, k, v and o are those of attention."
    if not args.num_experts:
        return
    targets = set(args.lora_targets)
    if targets & {"fc1", "fc2"} and not targets & {"experts", "shared_experts"}:
        shared = " and shared_experts" if args.moe_shared_expert_intermediate_size else ""
        yield (
            "the experts get no adapters: fc1 and fc2 are those of dense MLPs. To adapt them, add "
            f"experts{shared} to --lora-targets."
        )
    elif targets & {"fc1", "fc2"} and not _has_dense_layers(args):
        yield "fc1 and fc2 in --lora-targets have no effect: this model has no dense MLPs."
    would_group = args.moe_grouped_gemm and args.device == "cuda"
    if "experts" in targets and would_group and args.transformer_impl == "torch":
        yield "with --transformer-impl torch, experts that have adapters run one after another."


def _has_dense_layers(args: Namespace) -> bool:
    pattern = args.moe_layer_freq
    if args.hybrid_layer_pattern:
        return "-" in args.hybrid_layer_pattern
    if not args.num_experts:
        return True
    return 0 in pattern if isinstance(pattern, list) else pattern > 1
