"""What a run changes about itself to suit the checkpoint that it loads."""

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.parameter_order import has_fused_norms, kernels_of
from megatron_ext.job.model_config import gets_query_norm

_DEVICE_NAMES = {"cpu": "a CPU", "cuda": "a GPU"}


def follow_checkpoint(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> None:
    _leave_another_generators_state(command, config, checkpoint)
    if _has_query_norm(checkpoint):
        _keep_query_norm(command, config, checkpoint)


def _leave_another_generators_state(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> None:
    args = command.args
    if checkpoint.is_resumed and config.checkpoint.load_rng and checkpoint.device != args.device:
        config.checkpoint.load_rng = False
        command.notices.append(
            f"{checkpoint.folder} was saved on {_DEVICE_NAMES[checkpoint.device]}, whose random "
            f"state {_DEVICE_NAMES[args.device]} cannot take. Dropout starts again from the seed."
        )


def _has_query_norm(checkpoint: Checkpoint) -> bool:
    if checkpoint.shapes:
        return any("linear_q_proj.layer_norm" in key for key in checkpoint.shapes)
    stored = checkpoint.args
    if stored is None or checkpoint.our_settings.get("drops_query_norm"):
        return False
    return gets_query_norm(stored) and has_fused_norms(stored, checkpoint.kernels)


def _keep_query_norm(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> None:
    fact = f"{checkpoint.folder} has a norm inside linear_q_proj, which DeepSeek's models lack."
    if not has_fused_norms(command.args, kernels_of(config)):
        command.problems.append(
            f"{fact} Only Transformer Engine's own layers have it. Use --transformer-impl "
            "transformer_engine, without --parallel-linear-impl or LightopRMSNorm."
        )
    elif getattr(config.model, "drops_query_norm", False):
        config.model.drops_query_norm = False
        command.notices.append(f"{fact} This run keeps it.")
