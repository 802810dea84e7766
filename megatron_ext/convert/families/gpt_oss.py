"""gpt-oss: attention sinks, windows in every other layer, and experts with a clamped GeGLU."""

from argparse import Namespace

from torch import Tensor

from megatron_ext.convert.families.llama import EXPERTS, like_llama
from megatron_ext.convert.mapping.packing import Packing
from megatron_ext.convert.mapping.rules import HEADS, LAYER_WINDOWS, implies, moot, only, same


def _stacked(stored: str, parameter: str, *linears: str) -> Packing:
    """All experts' tensors as one, with the outputs last. Those of two linears alternate there."""
    is_down = len(linears) == 1

    def shape(model: Namespace) -> tuple[int, ...]:
        hidden, inner = model.hidden_size, model.moe_ffn_hidden_size
        inputs, outputs = (inner, hidden) if is_down else (hidden, 2 * inner)
        return (model.num_experts, *[inputs] * (parameter == "weight"), outputs)

    def parts(tensor: Tensor, _: Namespace) -> dict[str, Tensor]:
        return {
            f"mlp.experts.{number}.{linear}.{parameter}": own[..., first :: len(linears)].t()
            for number, own in enumerate(tensor)
            for first, linear in enumerate(linears)
        }

    return Packing(f"mlp.experts.{stored}", shape, parts)


GPT_OSS = like_llama(
    "gpt_oss",
    "GptOss",
    HEADS,
    LAYER_WINDOWS,
    # The releases have 0.9 here. transformers does not apply it, and it would drown a fine-tune.
    moot("router_aux_loss_coef"),
    implies(moe_aux_loss_coeff=1e-3),
    same(
        num_experts_per_tok="moe_router_topk",
        num_local_experts="num_experts",
        intermediate_size="moe_ffn_hidden_size",
        swiglu_limit="activation_func_clamp_value",
    ),
    only(attention_bias=True, swiglu_alpha=1.702),
    implies(swiglu=False, quick_geglu=True, glu_linear_offset=1.0),
    implies(add_bias_linear=True, softmax_type="learnable"),
    inner={**EXPERTS, "mlp.router": "mlp.router", "self_attention.core_attention": "self_attn"},
    packings=(
        _stacked("gate_up_proj", "weight", "gate_proj", "up_proj"),
        _stacked("gate_up_proj_bias", "bias", "gate_proj", "up_proj"),
        _stacked("down_proj", "weight", "down_proj"),
        _stacked("down_proj_bias", "bias", "down_proj"),
    ),
)
