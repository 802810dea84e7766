"""The model config and builder that Megatron's `pretrain()` is given in place of its own."""

from dataclasses import dataclass, field
from typing import ClassVar

from megatron.core.pipeline_parallel.utils import is_pp_first_stage, is_pp_last_stage
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig
from megatron.training.vocab_utils import model_vocab_size

from megatron_ext.kernels.backend import Kernels, TorchBackend
from megatron_ext.models.gpt import GPT
from megatron_ext.models.layers import decoder_spec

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

    def get_builder_cls(self) -> type["GPTBuilder"]:
        return GPTBuilder


class GPTBuilder(GPTModelBuilder):
    _model_config: GPTConfig

    def build_model(
        self,
        pg_collection: ProcessGroupCollection,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        vp_stage: int | None = None,
    ) -> GPT:
        model, stages = self._model_config, pg_collection.pp
        config = model.transformer
        backend = TorchBackend(model.kernels)
        return GPT(
            fused_loss=model.kernels.fused_loss,
            config=config,
            transformer_layer_spec=decoder_spec(config, backend, vp_stage, stages.rank()),
            vocab_size=model_vocab_size(
                model.vocab_size,
                should_pad_vocab=model.should_pad_vocab,
                make_vocab_size_divisible_by=model.make_vocab_size_divisible_by,
                tensor_model_parallel_size=config.tensor_model_parallel_size,
            ),
            max_sequence_length=model.seq_length,
            pre_process=is_pp_first_stage(stages) if pre_process is None else pre_process,
            post_process=is_pp_last_stage(stages) if post_process is None else post_process,
            pg_collection=pg_collection,
            vp_stage=vp_stage,
            **{name: getattr(model, name) for name in _PASSED_ON},
        )
