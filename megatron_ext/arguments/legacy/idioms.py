"""Ways of saying things that older scripts rely on, in flags that still exist."""

from megatron_ext.arguments.command import Command


def read_old_idioms(command: Command) -> None:
    args = command.args
    if args.tokenizer_type is None and args.vocab_file and args.merge_file:
        args.tokenizer_type = "GPT2BPETokenizer"  # The default of Megatron-LM's pretrain_gpt.py.
    if args.eval_iters == -1:
        command.notices.append(f"{command.spell('eval_iters')} turns evaluation off, as 0 does.")
        args.eval_iters = 0
    if "--use-legacy-models" in command.older_flags and args.transformer_impl == "local":
        command.notices.append(
            "the legacy model's --transformer-impl local becomes torch, which has its features."
        )
        command.override("transformer_impl", "torch", "--use-legacy-models")
    if "--use-custom-fsdp" in command.older_flags and args.ckpt_format == "torch_dist":
        command.notices.append("FSDP now saves and loads only --ckpt-format fsdp_dtensor.")
        command.override("ckpt_format", "fsdp_dtensor", "--use-custom-fsdp")
    if "--activations-checkpoint-method" in command.older_flags:
        command.override("checkpoint_activations", True, "--activations-checkpoint-method")
    grads = "megatron_fsdp_main_grads_dtype"
    is_narrow = (
        args.use_megatron_fsdp and command.given(grads) and "16" in str(getattr(args, grads))
    )
    if is_narrow and not (args.grad_reduce_in_bf16 or args.accumulate_allreduce_grads_in_fp32):
        command.notices.append(f"{command.spell(grads)} now needs --grad-reduce-in-bf16: it is on.")
        args.grad_reduce_in_bf16 = True
