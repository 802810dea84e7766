"""The model config and builder that Megatron's `pretrain()` is given in place of its own."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Self

from megatron.core.models.backends import BackendSpecProvider, get_backend_from_config
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.pipeline_parallel.utils import is_pp_first_stage, is_pp_last_stage
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build
from megatron.training.models.gpt import (
    GPTModelBuilder,
    GPTModelConfig,
    default_layer_spec,
    mtp_block_spec,
)
from megatron.training.vocab_utils import model_vocab_size

from megatron_ext.kernels.backend import Kernels, TorchBackend
from megatron_ext.models.gpt import GPT
from megatron_ext.models.latent_attention import correct_latent_attention
from megatron_ext.models.layers import decoder_spec, layer_spec
from megatron_ext.models.mtp import MTPSettings, mtp_spec

# Settings that `GPTModelConfig` and `GPTModel` know by the same name.
_PASSED_ON = (
    "fp16_lm_cross_entropy",
    "logit_dtype",
    "parallel_output",
    "position_embedding_type",
    "rope_scaling",
    "rope_scaling_factor",
    "rotary_base",
    "rotary_percent",
    "scatter_embedding_sequence_parallel",
    "seq_len_interpolation_factor",
    "share_embeddings_and_output_weights",
)


@dataclass(kw_only=True)
class GPTConfig(GPTModelConfig):
    builder: ClassVar[str] = f"{__name__}.GPTBuilder"

    kernels: Kernels = field(default_factory=Kernels)
    mtp: MTPSettings = field(default_factory=MTPSettings)
    drops_query_norm: bool = False
    """Whether latent attention on TE's own layers goes without the norm that DeepSeek's lacks."""

    def __setattr__(self, name: str, value: Any, /) -> None:
        # Latent attention's config has these too. Upstream writes them there but reads its own
        # defaults, so a config that is copied field by field would reset them.
        if name in ("rotary_base", "rotary_percent") and hasattr(self.transformer, name):
            return
        super().__setattr__(name, value)

    def get_builder_cls(self) -> type["GPTBuilder"]:
        return GPTBuilder

    def as_dict(self) -> dict[str, Any]:
        """For run_config.yaml. A model that Megatron's own builder can make is written as its."""
        values = super().as_dict()
        is_changed = self.mtp.own_tables or self.drops_query_norm or self.pre_wrap_hooks
        if is_changed or type(self) is not GPTConfig:
            return values  # Megatron refuses our class names, and so cannot build another model.
        ours = {"kernels": asdict(self.kernels), "mtp": asdict(self.mtp)}
        for name in (*ours, "drops_query_norm"):
            del values[name]
        metadata = self.extra_checkpoint_metadata or {}
        return values | {
            "_target_": f"{GPTModelConfig.__module__}.{GPTModelConfig.__name__}",
            "_builder_": GPTModelConfig.builder,
            "extra_checkpoint_metadata": metadata | {"megatron_ext": ours},
        }

    @classmethod
    def extending(cls, config: GPTModelConfig, **more: Any) -> Self:
        """`config` as this class, with values for the fields that it adds."""
        values = {each.name: getattr(config, each.name) for each in fields(config)}
        return cls(**values | more)


class GPTBuilder(GPTModelBuilder):
    _model_config: GPTConfig

    def build_model(
        self,
        pg_collection: ProcessGroupCollection,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        vp_stage: int | None = None,
    ) -> GPT:
        model = self._model_config
        stages = pg_collection.pp
        config = model.transformer
        vocab_size = model_vocab_size(
            model.vocab_size,
            should_pad_vocab=model.should_pad_vocab,
            make_vocab_size_divisible_by=model.make_vocab_size_divisible_by,
            tensor_model_parallel_size=config.tensor_model_parallel_size,
        )
        if model.kernels.change_the_layers:
            backend = TorchBackend(model.kernels)
            decoder = decoder_spec(config, backend, vp_stage, stages.rank())
        else:
            backend = get_backend_from_config(config)
            decoder = model.transformer_layer_spec or default_layer_spec(model, vp_stage)
        depths = None
        if (model.kernels, model.mtp) == (Kernels(), MTPSettings()):
            depths = mtp_block_spec(model, decoder, vp_stage=vp_stage, pp_rank=stages.rank())
        elif config.mtp_num_layers and get_mtp_num_layers_to_build(config, vp_stage, stages.rank()):
            depths = mtp_spec(config, self._last_layer(backend), backend, model.mtp, vocab_size)
        if config.multi_latent_attention and not model.transformer_layer_spec:
            layers = [*getattr(decoder, "layer_specs", [decoder])]
            if depths:
                layers += [depth.submodules.mtp_model_layer for depth in depths.layer_specs]
            correct_latent_attention(layers, model.drops_query_norm)
        return self.new_model(
            fused_loss=model.kernels.fused_loss,
            mtp=model.mtp,
            config=config,
            transformer_layer_spec=decoder,
            mtp_block_spec=depths,
            vocab_size=vocab_size,
            max_sequence_length=model.seq_length,
            pre_process=is_pp_first_stage(stages) if pre_process is None else pre_process,
            post_process=is_pp_last_stage(stages) if post_process is None else post_process,
            pg_collection=pg_collection,
            vp_stage=vp_stage,
            **{name: getattr(model, name) for name in _PASSED_ON},
        )

    def new_model(self, **arguments: Any) -> GPT:
        """Where a subclass puts a model of its own class."""
        return GPT(**arguments)

    def _last_layer(self, backend: BackendSpecProvider) -> ModuleSpec:
        """An MTP depth has the form of the model's last layer, whichever stage holds that."""
        model = self._model_config
        config = model.transformer
        if model.kernels.change_the_layers:
            return layer_spec(config, backend, config.num_layers - 1)
        return get_gpt_decoder_layer_specs(config, True, qk_l2_norm=config.qk_l2_norm)[-1]
