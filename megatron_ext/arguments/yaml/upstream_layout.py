"""The keys of upstream's own YAML layout, which are config fields and not always flags."""

import dataclasses

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.legacy.flags import MIGRATIONS
from megatron_ext.arguments.options import flag_of
from megatron_ext.arguments.yaml.files import Entry

_RENAMED = {
    "num_moe_experts": "num_experts",
    "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "delay_grad_reduce": "align_grad_reduce",
    "delay_param_gather": "align_param_gather",
}
_ACTIVATIONS = {"swiglu": "swiglu", "squaredrelu": "squared_relu", "squared_relu": "squared_relu"}
_NO_LONGER_READ = (
    "async_tensor_model_parallel_allreduce",
    "scatter_gather_tensors_in_pipeline",
    "log_learning_rate_to_tensorboard",
)
_NOTHING = (None, "", "false", "no")


def from_upstream_layout(command: Command, entries: list[Entry]) -> list[Entry]:
    from megatron.core.transformer import TransformerConfig  # Every parser imports this module.

    flagless = {*(field.name for field in dataclasses.fields(TransformerConfig)), *_NO_LONGER_READ}
    values = {entry.path[-1]: entry.value for entry in entries}
    kept, derived = [], []
    for entry in entries:
        key = entry.path[-1]
        word = entry.value.lower() if isinstance(entry.value, str) else entry.value
        new_key, value = _RENAMED.get(key, key), entry.value or None
        if key == "activation_func" and word not in (None, "gelu"):
            new_key, value = _ACTIVATIONS.get(str(word), f"activation_func {word}"), "true"
        elif key == "activation_func" and word == "gelu":
            kept += [
                dataclasses.replace(entry, path=(other,), value="false")
                for other in ("swiglu", "squared_relu")
                if other not in values
            ]
            continue
        elif key == "init_method" and word == "xavier_uniform":
            new_key, value = "init_method_xavier_uniform", "true"
        elif key == "persist_layer_norm" and word is not None:
            new_key, value = "no_persist_layer_norm", str(word in _NOTHING)
        elif key == "gated_linear_unit" and word not in _NOTHING:
            if values.get("activation_func") != "swiglu":
                command.problems.append(f"{entry.source}: {key} needs activation_func: swiglu.")
            continue
        elif key in flagless and new_key not in command.actions and flag_of(key) not in MIGRATIONS:
            derived += [] if word in _NOTHING or key == "activation_func" else [key]
            continue
        kept.append(dataclasses.replace(entry, path=(*entry.path[:-1], new_key), value=value))
    if derived:
        command.notices.append(
            f"{entries[0].file}: no flag sets {', '.join(derived)}, so Megatron's own values hold."
        )
    # A field that is spelled twice, as activation_func and swiglu are, is on if either says so.
    return sorted(kept, key=lambda entry: entry.value == "true")
