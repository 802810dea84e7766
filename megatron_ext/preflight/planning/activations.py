"""The bytes that one micro-batch leaves for its backward pass, tensor by tensor.

One formula cannot serve, since each choice of kernels keeps other tensors. All sizes are in bytes,
on one rank.
"""

import math
from dataclasses import dataclass
from typing import Any

from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_linear_attention_pattern,
)

from megatron_ext.kernels.loss import tile_tokens
from megatron_ext.models.layers import has_experts

FLOAT = 4
# The bytes of one FP8 number, with its share of the scales. Other recipes have one for a tensor.
_FP8_WITH_SCALES = {"mxfp8": 1 + 1 / 32, "blockwise": 1 + FLOAT / 128}


@dataclass(frozen=True)
class Activations:
    config: Any
    """A `TransformerConfig`, with the layout."""
    batch: int
    length: int
    vocabulary: int
    has_rotary: bool
    kernels: str
    is_compiled: bool
    device: str
    pattern: str = ""
    """Of a hybrid model's layers, without its MTP depths."""

    @property
    def element(self) -> int:
        """The bytes of one number."""
        return self.config.params_dtype.itemsize

    @property
    def fp8_element(self) -> float:
        return _FP8_WITH_SCALES.get(self.config.fp8_recipe, 1)

    def is_fp8(self, layer: int) -> bool:
        is_on = self.config.fp8 and self.kernels == "transformer_engine"
        return bool(is_on) and not is_first_last_bf16_layer(self.config, layer)

    def _linear_input(self, size: float, layer: int) -> float:
        """What a linear keeps of an input that nothing else keeps."""
        return size / self.element * self.fp8_element if self.is_fp8(layer) else size

    @property
    def tokens(self) -> float:
        return self.batch * self.length / self.config.context_parallel_size

    @property
    def _tensor_ranks(self) -> int:
        return self.config.tensor_model_parallel_size

    @property
    def _own_tokens(self) -> float:
        """The tokens of a rank's residual stream, which sequence parallelism splits."""
        return self.tokens / (self._tensor_ranks if self.config.sequence_parallel else 1)

    @property
    def stream(self) -> float:
        """The residual stream between two layers."""
        return self._own_tokens * self.config.hidden_size * self.element

    @property
    def gathered(self) -> float:
        """Sequence parallelism keeps one buffer for a linear's whole input."""
        return self.stream * self._tensor_ranks if self.config.sequence_parallel else 0

    def _sharded(self, width: float) -> float:
        """A tensor of all tokens, whose width tensor parallelism splits."""
        return self.tokens * width / self._tensor_ranks * self.element

    def _recomputes(self, module: str) -> bool:
        config = self.config
        return config.recompute_granularity == "selective" and module in config.recompute_modules

    def _norm(self, size: float) -> float:
        """What the norm of a tensor of this size keeps, without its output."""
        if self.is_compiled or self.kernels == "transformer_engine":
            return size
        fp32_copies = 2 if self.config.normalization == "RMSNorm" else 1
        return size / self.element * FLOAT * fp32_copies

    def _branch(self, layer: int) -> float:
        """A sublayer's norm, that norm's output, and the dropout on the sublayer's result."""
        mask = 1 / self.element if self.is_compiled or self.device == "cuda" else 1
        dropout = self.stream * mask if self.config.hidden_dropout else 0
        if self._recomputes("layernorm"):
            return self.stream + dropout
        return self._norm(self.stream) + self._linear_input(self.stream, layer) + dropout

    def _attention(self) -> float:
        config = self.config
        if config.multi_latent_attention:
            return self._latent_attention()
        queries = self._sharded(config.num_attention_heads * config.kv_channels)
        keys = self._sharded(max(config.num_query_groups, self._tensor_ranks) * config.kv_channels)
        kept = 2 * queries + 2 * keys  # The fused projection, and the attention's output.
        if self.kernels != "transformer_engine":  # Values are a view, which keeps all three alive.
            is_grouped = config.num_query_groups < config.num_attention_heads
            if self.has_rotary:
                kept += queries + keys
            elif is_grouped:
                kept += queries
        if config.qk_layernorm:
            kept += self._norm(queries + keys)
        return kept + self._whole_sequence(2 * keys) + self._scores()

    def _latent_attention(self) -> float:
        config = self.config
        heads = self.config.num_attention_heads
        latent_width = (config.q_lora_rank or 0) + config.kv_lora_rank
        latents = self._own_tokens * latent_width * self.element
        keys = self._sharded(heads * (config.qk_head_dim + config.qk_pos_emb_head_dim))
        values = self._sharded(heads * config.v_head_dim)
        if self.kernels == "torch":
            # Its kernel takes values as wide as the keys, so the output is copied without the rest.
            inputs = 3 * keys
            output = keys + values
        else:
            inputs = 2 * keys + values
            output = values

        kept = latents
        if config.qk_layernorm:
            kept += self._norm(latents)
        kept += output
        if not self._recomputes("mla_up_proj"):
            kept += inputs
        return kept + self._whole_sequence(2 * keys)

    def _whole_sequence(self, keys_and_values: float) -> float:
        """Our context parallelism gathers them. Transformer Engine passes them round a ring."""
        ranks = self.config.context_parallel_size
        return keys_and_values * ranks if ranks > 1 and self.kernels == "torch" else 0

    def _scores(self) -> float:
        if self.kernels != "local" or self._recomputes("core_attn"):
            return 0
        copies = 2.5 if self.config.attention_dropout else 1  # Dropout adds its output and a mask.
        return self._sharded(self.config.num_attention_heads * self.length) * copies

    def _hidden_units(self, size: float, layer: int, keeps_output: bool = True) -> float:
        """The input and the output of an activation function whose output has this size."""
        inputs = size * (2 if self.config.gated_linear_unit else 1)
        if self.config.activation_func_fp8_input_store and self.kernels == "transformer_engine":
            inputs /= self.element
        return inputs + (self._linear_input(size, layer) if keeps_output else 0)

    def _mlp(self, layer: int) -> float:
        config = self.config
        if "E" not in self.kinds(layer):
            units = self._hidden_units(self._sharded(config.ffn_hidden_size), layer)
            return 0 if self._recomputes("mlp") else units
        if self._recomputes("moe"):
            return 0
        # Taken to be spread evenly over the experts.
        routed = self._own_tokens * config.moe_router_topk * config.expert_tensor_parallel_size
        width = config.moe_ffn_hidden_size / config.expert_tensor_parallel_size
        keeps_output = not self._recomputes("moe_act")
        units = self._hidden_units(routed * width * self.element, layer, keeps_output)
        shared_width = config.moe_shared_expert_intermediate_size or 0
        shared = self._hidden_units(self._sharded(shared_width), layer)
        router = 3 * self._own_tokens * config.num_moe_experts * FLOAT
        dispatched = self._linear_input(routed * config.hidden_size * self.element, layer)
        if self.is_fp8(layer):  # The router keeps the norm's output as it is.
            router += self.stream - (0 if shared_width else self._linear_input(self.stream, layer))
        return dispatched + units + shared + router

    def _projection(self, layer: int) -> float:
        """Attention keeps its output. With delayed scaling, the next linear keeps it in FP8 too."""
        config = self.config
        if not self.is_fp8(layer) or config.fp8_recipe != "delayed":
            return 0
        head = config.v_head_dim if config.multi_latent_attention else config.kv_channels
        return self._linear_input(self._sharded(config.num_attention_heads * head), layer)

    def layer(self, layer: int) -> float:
        kinds = self.kinds(layer)
        kept = len(kinds) * self._branch(layer)
        if "*" in kinds:
            kept += self._attention() + self._projection(layer)
        if "M" in kinds or "G" in kinds:
            kept += self._recurrent(is_mamba="M" in kinds)
        return kept + (self._mlp(layer) if kinds[-1] in "-E" else 0)

    def kinds(self, layer: int) -> str:
        """Its branches, by the symbols of a hybrid model's pattern. A GPT's layer has two."""
        config = self.config
        if self.pattern:
            return self.pattern.replace("|", "")[layer]
        is_sparse = config.num_moe_experts and has_experts(config, layer)
        return "*G"[get_linear_attention_pattern(config)[layer]] + ("E" if is_sparse else "-")

    def _recurrent(self, is_mamba: bool) -> float:
        """As in fused kernels: the projection, what is convolved, and the gated norm's ends."""
        config = self.config
        if is_mamba:
            heads = config.mamba_num_heads or 2 * config.hidden_size // config.mamba_head_dim
            values = heads * config.mamba_head_dim
            keys = config.mamba_num_groups * config.mamba_state_dim
        else:
            values = config.linear_num_value_heads * config.linear_value_head_dim
            keys = config.linear_num_key_heads * config.linear_key_head_dim
        return self._sharded(2 * (values + 2 * keys) + 3 * values)

    def layers(self, numbers: list[int]) -> tuple[float, float]:
        """What a run of layers keeps, and what its backward pass needs on top of that."""
        config = self.config
        sizes = [self.layer(number) for number in numbers]
        working = max((self._backward(number) for number in numbers), default=0)
        if config.recompute_granularity != "full" or not sizes:
            return sum(sizes), working
        count = config.recompute_num_layers
        if config.recompute_method == "block":
            kept = self.stream * len(sizes[:count]) + sum(sizes[count:])
            return kept, working + max(0, max(sizes) - sum(sizes[count:]))
        return self.stream * math.ceil(len(sizes) / count), working + sum(sorted(sizes)[-count:])

    def _backward(self, layer: int) -> float:
        """The gradients that are alive at once in a layer's MLP, and its weight's gradient."""
        config = self.config
        is_dense = "E" not in self.kinds(layer)
        units = self._sharded(config.ffn_hidden_size) if is_dense else self._mlp(layer) / 4
        copies = 4
        if self.is_compiled:
            copies = 2 if config.gated_linear_unit else 1
        is_recomputed = is_dense and self._recomputes("mlp")
        recomputed = self._hidden_units(units, layer) if is_recomputed else 0
        return 2 * self.stream + copies * units + recomputed

    @property
    def table(self) -> float:
        """The gradient of this rank's share of the vocabulary."""
        return self.vocabulary / self._tensor_ranks * self.config.hidden_size * self.element

    def head(self) -> tuple[float, float]:
        """What the final norm and the loss keep, and what they need on top of that."""
        kept = self._norm(self.stream) + self.stream
        words = self.vocabulary // self._tensor_ranks
        if self.kernels != "torch":
            logits = self.tokens * words
            return kept + logits * FLOAT, logits * self.element + self.table
        whole = self.tokens * self.config.hidden_size * self.element
        kept += whole - self.stream  # The loss keeps its input for all tokens.
        tile = tile_tokens(int(self.tokens), words, self.device) * words
        scratch = 0 if self.is_compiled else 3 * FLOAT + 1
        return kept + whole + self.table, tile * (self.element + scratch)
