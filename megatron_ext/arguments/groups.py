"""All that we add to a training run's parser."""

from megatron_ext.arguments import options, run_options, tuning_options

OPTION_GROUPS: dict[str, type[options.Options]] = {
    "launch": options.LaunchOptions,
    "scripts": options.ScriptOptions,
    "tokenizers": options.TokenizerOptions,
    "data": options.DataOptions,
    "retention": run_options.RetentionOptions,
    "guards": run_options.GuardOptions,
    "records": run_options.RecordOptions,
    "kernels": options.KernelOptions,
    "multi-token prediction": options.MTPOptions,
    "profilers": options.ProfilerOptions,
    "SFT": tuning_options.SFTOptions,
    "LoRA": tuning_options.LoRAOptions,
    "EMA": tuning_options.EMAOptions,
    "Retro": options.RetroOptions,
}

# Upstream's flags that get more choices: the choices, and what they add to the help.
EXTRA_CHOICES = {
    "normalization": (
        ("LightopRMSNorm",),
        "LightopRMSNorm is RMSNorm on the lightop library where that is installed.",
    ),
    "tokenizer_type": (
        ("Llama3Tokenizer", "QwenTokenizer", "DeepSeekV2Tokenizer"),
        "Llama3Tokenizer, QwenTokenizer and DeepSeekV2Tokenizer read their makers' files.",
    ),
    "transformer_impl": (
        ("torch",),
        "torch is tuned PyTorch kernels, and the default without Transformer Engine.",
    ),
}
