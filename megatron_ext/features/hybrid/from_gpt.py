"""A hybrid model can start from a GPT's checkpoint. Upstream finds a misfit only as it loads."""

from collections.abc import Iterator

from megatron.core.dist_checkpointing.gpt_checkpoint_interop import gpt_compatible_layer_maps
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.checkpoint import Checkpoint


def starting_from_a_gpt(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    try:
        room = gpt_compatible_layer_maps(command.args.hybrid_layer_pattern).num_gpt_layers
    except ValueError as error:
        yield f"{checkpoint.folder} holds a GPT. {error}"
        return
    layers = getattr(checkpoint.args, "num_layers", room)
    if layers != room:
        pattern = command.spell("hybrid_layer_pattern")
        yield (
            f"{checkpoint.folder} holds a GPT of {layers} layers, and {pattern} has room "
            f"for {room}."
        )

    # Upstream loads this state under --finetune too, as it does for no other checkpoint.
    has_optimizer = checkpoint.run_config.get("checkpoint", {}).get("save_optim")
    if not (has_optimizer and config.checkpoint.load_optim):
        return
    if checkpoint.has_state_by_position:
        yield (
            f"a hybrid model cannot take the optimizer state of {checkpoint.folder}. "
            "Pass --no-load-optim."
        )
    else:
        command.notices.append(
            "this hybrid model also takes the GPT's optimizer state. --no-load-optim starts afresh."
        )
