"""Flags of which a command can have only one. A later file's choice replaces an earlier one's."""

EXCLUSIVE = [
    ("fp16", "bf16"),
    ("swiglu", "squared_relu", "quick_geglu"),
    ("train_iters", "train_samples", "train_epochs"),
    ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples"),
    ("mock_data", "data_path", "data_args_path", "train_data_path", "per_split_data_args_path"),
    ("global_batch_size", "step_batch_size_schedule"),
    ("rampup_batch_size", "step_batch_size_schedule"),
    ("num_layers", "encoder_num_layers"),
    ("seq_length", "encoder_seq_length"),
    ("multi_latent_attention", "group_query_attention"),
    ("qk_layernorm", "qk_l2_norm"),
    ("use_megatron_fsdp", "use_torch_fsdp2"),
    ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"),
]


# Under these, no rank holds whole weights. Few features can live with that.
FSDP = " use_megatron_fsdp use_torch_fsdp2 "
# Under these, no rank sees a whole sequence pass through the whole model.
SPLIT_FORWARD = " pipeline_model_parallel_size context_parallel_size sequence_parallel "
