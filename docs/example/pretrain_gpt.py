"""A script for megatron-core 0.21 that takes one function from megatron_ext: the parser."""

import functools

import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.enums import ModelType
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, get_run_config, pretrain
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func

from megatron_ext import parse_and_validate_args  # Was: from megatron.training.arguments


def datasets(sample_counts, vp_stage=None):
    """Every rank reads its own copy of each batch, which keeps this example short."""
    kind, config, _ = get_run_config().data.builder_inputs()
    return BlendedMegatronDatasetBuilder(kind, sample_counts, lambda: True, config).build()


datasets.is_distributed = True


def forward_step(iterator, model):
    sample = next(iterator)
    names = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
    device = torch.cuda.current_device()
    batch = {name: sample[name].to(device) if name in sample else None for name in names}
    group = parallel_state.get_context_parallel_group()
    batch = get_batch_on_this_cp_rank(batch, dynamic_cp=False, cp_group=group)
    losses = model(
        *(batch[name] for name in names[:3]), labels=batch["labels"], loss_mask=batch["loss_mask"]
    )
    return losses, functools.partial(
        build_loss_func(get_run_config()), batch["loss_mask"], model=model
    )


def run(args, **options):
    model = argument_utils.gpt_config_from_args(args)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, **options)


if __name__ == "__main__":
    run(parse_and_validate_args())
