"""A shape's model in other libraries, compiled as each advises: from tokens to the loss."""

from typing import Any

import torch
from shapes import BALANCING, Shape
from torch import Tensor, nn


def in_transformers(shape: Shape) -> Any:
    import transformers

    sizes: dict[str, Any] = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.groups,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.sequence,
        "tie_word_embeddings": True,
        "use_cache": False,
        "attn_implementation": "sdpa",
    }
    if not shape.experts:
        llama = transformers.LlamaConfig(intermediate_size=shape.ffn, **sizes)
        return transformers.LlamaForCausalLM(llama).train()
    mixtral = transformers.MixtralConfig(
        intermediate_size=shape.ffn // shape.experts_per_token,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.experts_per_token,
        output_router_logits=True,  # Or it has no balancing loss.
        router_aux_loss_coef=BALANCING,
        **sizes,
    )
    return transformers.MixtralForCausalLM(mixtral).train()


class Transformers(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.model = torch.compile(in_transformers(shape))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss


class Torchtitan(nn.Module):
    """Version 0.2's Llama and loss, with --compile.enable and no activation checkpointing."""

    def __init__(self, shape: Shape) -> None:
        from torchtitan.components.loss import cross_entropy_loss
        from torchtitan.config.job_config import Compile
        from torchtitan.models.llama3 import Transformer, TransformerModelArgs
        from torchtitan.models.llama3.infra.parallelize import apply_compile

        super().__init__()
        sizes = TransformerModelArgs(
            dim=shape.hidden,
            n_layers=shape.layers,
            n_heads=shape.heads,
            n_kv_heads=shape.groups,
            vocab_size=shape.vocabulary,
            max_seq_len=shape.sequence,
            multiple_of=shape.ffn,  # It rounds the MLP's width up to this.
        )
        self.model = Transformer(sizes)
        assert self.model.layers["0"].feed_forward.w1.out_features == shape.ffn
        with torch.no_grad():
            self.model.init_weights()
        self.model.tok_embeddings.weight = self.model.output.weight
        apply_compile(self.model, Compile(enable=True))
        self.loss = torch.compile(cross_entropy_loss)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.loss(self.model(tokens), tokens) / tokens.numel()


MODELS = {"transformers": Transformers, "torchtitan": Torchtitan}
