"""The registry. A feature is one module or folder here, and its lines below.

A feature's top module is imported whenever flags are parsed. So it imports `inference`, `convert`
and heavy libraries only inside its hooks. No feature imports another.
"""

# Hooks are called in this order. An export, for one, takes the average before it merges adapters.
BUILT_IN = (
    "megatron_ext.training.pretraining:Pretraining",
    "megatron_ext.features.machine_failures:MachineFailures",
    "megatron_ext.features.older_defaults:OlderDefaults",
    "megatron_ext.features.hub:HubModel",
    "megatron_ext.features.hub:FinalExport",
    "megatron_ext.features.tokens.paths:TokenizerPaths",
    "megatron_ext.features.raw_text:RawText",
    "megatron_ext.features.sft:SFT",
    "megatron_ext.features.ptuning:PTuning",
    "megatron_ext.features.retro:Retro",
    "megatron_ext.features.retro:ChunkLength",
    "megatron_ext.features.hybrid:Hybrid",
    "megatron_ext.features.delta_net:GatedDeltaLayers",
    "megatron_ext.features.variants:Variants",
    "megatron_ext.features.tightened:TightenedRules",
    "megatron_ext.features.profiling:Profiling",
    "megatron_ext.features.ema:EMA",
    "megatron_ext.features.lora:LoRA",
    "megatron_ext.features.quantization.clamps:Clamps",
    "megatron_ext.features.quantization.inputs:QuantizedInputs",
    "megatron_ext.features.tokens.added:AddedTokens",
    "megatron_ext.features.alignment.scorer:ScoreHead",
    "megatron_ext.features.alignment.reward:Reward",
    "megatron_ext.features.alignment.dpo:DPO",
    "megatron_ext.features.alignment.online.grpo:GRPO",
    "megatron_ext.features.alignment.online.ppo:PPO",
    "megatron_ext.features.distillation:Distillation",
    "megatron_ext.features.fsdp:FSDPCheckpoints",
    "megatron_ext.features.recovery.resuming:Resuming",
    "megatron_ext.features.recovery.background:BackgroundSaving",
    "megatron_ext.features.recovery.integrity:Integrity",
    "megatron_ext.features.recovery.divergence:Divergence",
    "megatron_ext.features.skipping:Skipping",
    "megatron_ext.features.heartbeat:Heartbeat",
    "megatron_ext.features.optimizers:Optimizers",
    "megatron_ext.features.full_validation:FullValidation",
    "megatron_ext.features.corpus_losses:CorpusLosses",
    "megatron_ext.features.benchmarks:Benchmarks",
    "megatron_ext.features.tracking:Tracking",
    "megatron_ext.features.plugin_models:PluginModels",
    "megatron_ext.features.cpu_kernels:CPUKernels",
    "megatron_ext.features.gpu_kernels:GPUKernels",
    "megatron_ext.features.batch_ramp:BatchRamp",
    "megatron_ext.features.callers_masks:CallersMasks",
)

# The features' sub-commands: the module here that has `main`, and the line for --help.
COMMANDS = {
    "ptune": ("ptuning.ptune_command", "make a GPT a text classifier, with virtual prompt tokens"),
    "classify": ("ptuning.classify_command", "label texts with such a classifier"),
    "quantize": ("quantization.command", "write a model in int8, int4 or FP8, for vLLM"),
    "serve": ("serving.serve_command", "answer OpenAI's API with a checkpoint, to try it out"),
    "chat": ("serving.chat_command", "talk to a checkpoint in the terminal"),
    "retro": ("retro.store.command", "build the database, index and neighbours for Retro"),
}
