"""Whole layers compiled: one graph up to the attention kernel, and one from there on.

The graphs are traced from Megatron's own methods, on a twin of the layer. It has the same
parameters, but no hooks, and linears that the compiler can see through. The attention kernel stays
outside, since documents change from one batch to the next.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.utils import ensure_params_ready, make_viewless_tensor
from torch import Tensor, nn

from megatron_ext.features.gpu_kernels import fp8, wgrad
from megatron_ext.features.gpu_kernels.upgrades import TOLERANCE, Upgrade, require_close
from megatron_ext.kernels.attention import FusedAttention
from megatron_ext.kernels.hooks import has_hooks

# With any of these, something runs between the parts that the compiler cannot trace.
_UNTRACEABLE = ("attention_output_gate", "no_rope_freq", "test_mode", "qk_clip")
_USUAL_INPUTS = {"attention_mask", "rotary_pos_emb", "padding_mask"}


class _Linear(nn.Module):
    """One of Megatron's linears, where no tensor parallelism splits it."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._parameters = linear._parameters
        self.skip_bias_add = linear.skip_bias_add
        self.fp8_recipe = getattr(linear, "fp8_recipe", None)
        fuses = linear.gradient_accumulation_fusion and hasattr(linear.weight, "main_grad")
        self.fuses_wgrad = fuses and not self.fp8_recipe

    def forward(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        rows = hidden.flatten(end_dim=-2)
        if self.fp8_recipe:
            rows = self.fp8_recipe.multiply(rows, self.weight)
        elif self.fuses_wgrad:
            rows = wgrad.TracedLinear.apply(rows, self.weight)
        else:
            rows = F.linear(rows, self.weight)
        output = rows.unflatten(0, hidden.shape[:-1])
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None


class _Stop(nn.Module):
    """In place of the attention kernel: it hands its inputs out of the first graph."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
        return query.contiguous(), key.contiguous(), value.contiguous()


def _without_hooks(module: nn.Module) -> Any:
    """A copy of the module and of its parts, which has the very same parameters."""
    twin = copy.copy(module)
    twin._forward_hooks = OrderedDict()
    twin._forward_pre_hooks = OrderedDict()
    twin._modules = {name: part and _without_hooks(part) for name, part in module._modules.items()}
    return twin


def _traceable(layer: Any) -> Any:
    twin = _without_hooks(layer)
    attention = twin.self_attention
    attention.core_attention = _Stop()
    attention.checkpoint_core_attention = False
    if twin.is_moe_layer:
        twin.mlp = IdentityOp()  # Its shapes follow the routing, so it stays outside.
    elif twin.config.activation_func is F.silu:
        # Megatron's own kernel for SwiGLU could not be fused with its neighbours.
        twin.mlp.config = copy.copy(twin.mlp.config)
        twin.mlp.config.bias_activation_fusion = False
    for parent in list(twin.modules()):
        for name, part in parent.named_children():
            if isinstance(part, ColumnParallelLinear | RowParallelLinear):
                setattr(parent, name, _Linear(part))
    return twin


@torch.compile(fullgraph=True, dynamic=False)
def _up_to_attention(twin: Any, hidden: Tensor, rotary: Tensor | None) -> Any:
    normalized = twin.input_layernorm(hidden)
    attention = twin.self_attention
    return attention.forward_pre_attn_and_core_attn(normalized, None, rotary_pos_emb=rotary)


@torch.compile(fullgraph=True, dynamic=False)
def _after_attention(twin: Any, attended: Tensor, residual: Tensor) -> Tensor:
    hidden = _add(twin, twin.self_attention.forward_post_core_attn(attended), residual)
    if twin.is_moe_layer:
        return hidden
    return _add(twin, twin.mlp(twin.pre_mlp_layernorm(hidden)), hidden)


def _add(twin: Any, output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor) -> Tensor:
    output, bias = output_and_bias
    if bias is not None:
        output = output + bias
    return residual + F.dropout(output, twin.hidden_dropout)


class _Compiled:
    """A layer's `forward`. What it was not proved for goes to Megatron's own."""

    def __init__(self, layer: Any, shape: tuple[int, ...]) -> None:
        self.layer = layer
        self.shape = shape
        self.twin = _traceable(layer)
        self.parts = [layer.get_submodule(name) for name, _ in self.twin.named_modules()][1:]
        self.parameters = list(self.twin.parameters())
        linears = [part for part in self.twin.modules() if isinstance(part, _Linear)]
        self.fused_weights = [linear.weight for linear in linears if linear.fuses_wgrad]

    def __call__(self, hidden_states: Tensor, *more: Any, **inputs: Any) -> tuple[Tensor, None]:
        layer, hidden = self.layer, hidden_states
        given = {name for name, value in inputs.items() if value is not None}
        is_usual = hidden.shape == self.shape and given <= _USUAL_INPUTS
        if more or not (layer.training and is_usual) or has_hooks(self.parts):
            return TransformerLayer.forward(layer, hidden, *more, **inputs)
        attention = layer.self_attention
        attend = attention.core_attention
        if attention.checkpoint_core_attention:
            attend = attention._checkpointed_attention_forward
        # DDP waits for a weight's all-gather only in a module that is called.
        ensure_params_ready(self.parameters)
        attend = functools.partial(attend, attention_mask=inputs.get("attention_mask"))
        hidden = self.run(hidden, inputs.get("rotary_pos_emb"), attend)
        if layer.is_moe_layer:
            return layer._forward_mlp(hidden, padding_mask=inputs.get("padding_mask")), None
        return make_viewless_tensor(hidden, hidden.requires_grad, keep_graph=True), None

    def run(self, hidden: Tensor, rotary: Tensor | None, attend: Callable[..., Tensor]) -> Tensor:
        wgrad.expect(self.fused_weights)
        attended = attend(*_up_to_attention(self.twin, hidden, rotary))
        return _after_attention(self.twin, attended.contiguous(), hidden)


class _Mix(nn.Module):
    """Attention's stand-in for the proof. It talks to no other rank, and draws no numbers."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        sharing = query.shape[2] // key.shape[2]
        # Neighbours' keys, since a token's own would be rotated as its query is.
        key = key.roll(1, dims=0).repeat_interleave(sharing, dim=2)
        value = value.repeat_interleave(sharing, dim=2)
        return ((query * key).tanh() + value).flatten(2)


class CompiledLayers(Upgrade):
    name = "the compilation of whole layers"

    def __init__(self, rows: int, modules: Sequence[nn.Module], device: torch.device) -> None:
        """`rows` is the micro-batch size."""
        super().__init__(modules, device)
        self.rotary = next((each for each in modules if isinstance(each, RotaryEmbedding)), None)
        if self.modules:
            config = self.modules[0].config
            length = config.max_seq_length_per_sample // config.context_parallel_size
            self.shape = (length, rows, config.hidden_size)

    def suits(self, module: Any) -> bool:
        if type(module) is not TransformerLayer or type(module.self_attention) is not SelfAttention:
            return False
        config = module.config
        recomputes_parts = config.recompute_granularity == "selective" and (
            set(config.recompute_modules) - {"core_attn", "moe", "shared_experts"}
        )
        return (
            isinstance(module.self_attention.core_attention, FusedAttention)  # Not a script's own.
            and not isinstance(module.mlp, IdentityOp)  # A hybrid model's layer is half of one.
            and not isinstance(module.mlp_bda, nn.Module)  # It would do more than add.
            and config.tensor_model_parallel_size == 1
            and config.params_dtype != torch.float32
            and config.cuda_graph_impl == "none"
            and config.mlp_chunks_for_training == 1
            and not any(getattr(config, name) for name in _UNTRACEABLE)
            and not recomputes_parts
            and not config.fp32_residual_connection
            and module._get_residual_connection_for_mlp(operation="read") is None
            and isinstance(module.cross_attention, IdentityOp)
            and not has_hooks(module.modules())
        )

    def prove(self) -> None:
        """At the run's own size, so that the graphs that are proved are those that will train."""
        kinds = {(layer.is_moe_layer, _is_fp8(layer)): layer for layer in self.modules}
        for layer in kinds.values():
            with torch.random.fork_rng([self.device] if self.device.index is not None else []):
                self._prove(layer)

    def _prove(self, layer: Any) -> None:
        hidden = self.draw(*self.shape).requires_grad_()
        grad = self.draw(*self.shape)
        rotary = self._angles(layer.config.max_seq_length_per_sample)
        compiled = _Compiled(layer, self.shape)
        plain = _without_hooks(layer)
        plain.self_attention.core_attention = _Mix()
        plain.self_attention.checkpoint_core_attention = False
        weights = [weight for weight in compiled.parameters if weight.requires_grad]
        if layer.hidden_dropout:  # It has no plain result to equal, but it must compile.
            _gradients(compiled.run(hidden, rotary, _Mix()), grad, hidden, weights)
            plain.hidden_dropout = compiled.twin.hidden_dropout = 0.0

        forward = plain._forward_attention if layer.is_moe_layer else plain.forward
        expected = _gradients(forward(hidden, rotary_pos_emb=rotary)[0], grad, hidden, weights)
        actual = _gradients(compiled.run(hidden, rotary, _Mix()), grad, hidden, weights)
        for pair in zip(actual, expected, strict=True):
            require_close(*pair, 2 * fp8.TOLERANCE if _is_fp8(layer) else TOLERANCE)

    def _angles(self, length: int) -> Tensor | None:
        angles = None if self.rotary is None else self.rotary(length)
        return angles[0] if isinstance(angles, tuple) else angles  # YaRN also gives its scale.

    def install(self, stack: ExitStack) -> None:
        stack.callback(wgrad.forget)
        for layer in self.modules:
            layer.forward = _Compiled(layer, self.shape)


def _is_fp8(layer: Any) -> bool:
    return hasattr(layer.self_attention.linear_qkv, "fp8_recipe")


def _gradients(output: Tensor, grad: Tensor, hidden: Tensor, weights: list[Any]) -> list[Tensor]:
    """The output, and each gradient from wherever it was put. DDP's buffers are left clean."""
    grad_hidden, *returned = torch.autograd.grad(
        output, [hidden, *weights], grad, allow_unused=True
    )
    results = [output.detach(), grad_hidden]
    for weight, gradient in zip(weights, returned, strict=True):
        if weight.grad_added_to_main_grad:
            gradient = weight.main_grad.clone()
            weight.main_grad.zero_()
            weight.grad_added_to_main_grad = False
        if gradient is not None:  # The norm before the experts is not part of this.
            results.append(gradient)
    return results
