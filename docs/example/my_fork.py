"""What forks usually add, as a plugin: a tokenizer, an optimizer, a change to the model, layers."""

from dataclasses import dataclass

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.identity_op import IdentityOp

from megatron_ext import (
    Feature,
    Options,
    option,
    register_feature,
    register_optimizer,
    register_tokenizer,
)


class Bytes:
    vocab_size = 257
    eod = 256

    def tokenize(self, text):
        return list(text.encode())

    def detokenize(self, ids):
        return bytes(token for token in ids if token != self.eod).decode(errors="replace")


register_tokenizer("Bytes", lambda config: Bytes())
register_optimizer("rmsprop", lambda groups, config: torch.optim.RMSprop(groups, config.lr))


@dataclass
class ScaleOptions(Options):
    embedding_scale: float | None = option(None, above=0, checkpoint="meaning")
    """Multiply the embeddings by this."""


@register_feature
class EmbeddingScale(Feature):
    name = "embedding scale"
    options = ScaleOptions
    switch = "embedding_scale"

    def model_hooks(self):
        return [self.attach]

    def attach(self, model):
        if model.pre_process:
            scale = self.args.embedding_scale
            model.embedding.register_forward_hook(lambda _, inputs, output: scale * output)


# For --spec my_fork layer: Megatron's own layer, without the norm before its MLP.
layer = get_gpt_layer_local_spec()
layer.submodules.pre_mlp_layernorm = IdentityOp
