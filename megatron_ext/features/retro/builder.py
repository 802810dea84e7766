"""The config and builder that Megatron is given for a Retro model."""

import functools
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from megatron.core.models.backends import get_backend_from_config
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_ext.features.retro.config import RetroConfig
from megatron_ext.features.retro.layers import with_retrieval
from megatron_ext.features.retro.model import Retro
from megatron_ext.features.retro.options import RetroOptions
from megatron_ext.features.retro.project import read_project
from megatron_ext.kernels.backend import TorchBackend
from megatron_ext.models.builder import GPTBuilder, GPTConfig
from megatron_ext.models.gpt import GPT
from megatron_ext.toolkit.configs import changed


def retro_config(transformer: TransformerConfig, args: Namespace) -> RetroConfig:
    shared = RetroOptions.facts().keys() & RetroConfig.__dataclass_fields__.keys()
    values = {name: getattr(args, name) for name in shared}
    values["retro_encoder_num_layers"] = args.retro_encoder_layers
    values["retro_split_preprocessing"] = args.split or "1"
    if not args.mock_data:
        project = read_project(args.retro_project_dir)
        values["retro_block_size"] = project.block_size
        values["retro_neighbor_dirs"] = project.neighbor_dirs
    return changed(transformer, RetroConfig, **values)


@dataclass(kw_only=True)
class RetroModelConfig(GPTConfig):
    builder: ClassVar[str] = f"{__name__}.RetroBuilder"

    def get_builder_cls(self) -> type[GPTBuilder]:
        return RetroBuilder


class RetroBuilder(GPTBuilder):
    def new_model(self, **arguments: Any) -> GPT:
        decoder = self._with_retrieval(arguments.pop("transformer_layer_spec"))
        return Retro(transformer_layer_spec=decoder, **arguments)

    def _with_retrieval(self, decoder: Any) -> TransformerBlockSubmodules:
        model = self._model_config
        config = model.transformer
        on_te = config.transformer_impl == "transformer_engine"
        if isinstance(decoder, ModuleSpec):  # One spec for all layers.
            final_norm = get_backend_from_config(config).layer_norm(
                rms_norm=config.normalization == "RMSNorm"
            )
            decoder = TransformerBlockSubmodules([decoder] * config.num_layers, final_norm)
        rotary = None
        if config.retro_encoder_rotary and model.position_embedding_type in ("rope", "yarn"):
            rotary = functools.partial(
                RotaryEmbedding,
                config.kv_channels,
                model.rotary_percent,
                config.rotary_interleaved,
                rotary_base=model.rotary_base,
            )
        backend = TorchBackend(replace(model.kernels, fused_attention=not on_te))
        return with_retrieval(decoder, config, backend, rotary)
