"""The core's own options for a training run. Each field is one flag, and its docstring its help."""

import math
from argparse import Namespace
from dataclasses import dataclass
from typing import Literal

from megatron_ext.arguments.options import InToy, Options, Role, option

_WITH_MTP = ("mtp_num_layers", "num_nextn_predict_layers")
_JUDGING_VALIDATION = ("patience", "keep_best_checkpoints")


@dataclass
class LaunchOptions(Options):
    """Where the run happens, and how its processes find each other."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one. cpu runs a GPU command here, and lists what it swapped."""

    rank: int | None = option(None, at_least=0)
    """This process's rank among all processes. By default, the launcher's."""

    world_size: int | None = option(None, at_least=1)
    """The number of processes on all nodes together. By default, the launcher's."""

    dist_url: str = "env://"
    """Where the ranks meet: tcp://HOST:PORT, file:///PATH, or env:// for MASTER_ADDR and
    MASTER_PORT."""

    verbose: bool = False
    """Show Megatron's dump of all arguments, its start-up messages and its library warnings."""


@dataclass
class ScriptOptions(Options):
    """Where else settings come from."""

    config: list[str] | None = option(None, action="append", nargs=None, metavar="FILE")
    """A YAML file of flags, or the name of a recipe. Repeatable: later files win, and typed flags
    win over all."""

    plugin: list[str] | None = option(None, action="extend", metavar="FILE_OR_MODULE")
    """Python code to import first. It can register tokenizer types, optimizers and features, and
    hold a --spec. Any sub-command takes this flag."""

    megatron_version: str | None = None
    """The release that this script was written for, from 0.10. Restores its defaults."""


@dataclass
class TokenizerOptions(Options):
    """Additions to any tokenizer."""

    extra_vocab_size: int = option(0, at_least=0, checkpoint=Role.RESTORED)
    """Embedding rows to add to the tokenizer's vocabulary, before it is padded."""

    eod_token: str | None = None
    """The token that ends a document, as its text or its id. By default, the tokenizer's own."""


@dataclass
class DataOptions(Options):
    """How a run reads its data, and the checks on it."""

    train_epochs: float | None = option(None, above=0, at_most=4 * 10**9, toy=InToy.DROPPED)
    """The run's length, in passes over the training data."""

    chat_template: str | None = option(None, needs="sft")
    """A file with a Jinja template for conversations, in place of the tokenizer's."""

    data_columns: list[str] | None = option(None, needs="sft", metavar="KEY=COLUMN")
    """Conversations' own names for our keys, as in prompt=question response=answer."""

    allow_tokenizer_mismatch: bool = False
    """Train on data that its .meta.json says was made with another tokenizer."""


@dataclass
class ResumeOptions(Options):
    """Where a run starts from."""

    auto_resume: bool = option(False, toy=InToy.DROPPED)
    """Continue from --save once it holds a checkpoint. Until then, --load and --finetune apply."""

    base_checkpoint: str | None = option(None, toy=InToy.DROPPED)
    """Where the frozen model under a checkpoint's adapters or prompts is now, if it has moved."""


@dataclass
class RetentionOptions(Options):
    """Which checkpoints stay, and when to stop. The newest always stays, as does another run's."""

    keep_last_checkpoints: int | None = option(None, at_least=1, needs="save")
    """Keep this many of the newest."""

    keep_best_checkpoints: int | None = option(None, at_least=1, needs="save")
    """Keep this many with the best --validation-metric."""

    patience: int | None = option(None, at_least=1, toy=InToy.DROPPED)
    """Stop after this many validations in a row that do not beat the best."""

    validation_metric: str = option("lm loss", needs=_JUDGING_VALIDATION)
    """What --keep-best-checkpoints and --patience go by: a name from the validation line."""

    validation_goal: Literal["min", "max"] = option("min", needs=_JUDGING_VALIDATION)
    """Whether lower or higher is better."""

    def rank_of(self, score: float) -> float:
        """Lower is better."""
        if math.isnan(score):
            return math.inf
        return score if self.validation_goal == "min" else -score


@dataclass
class RecordOptions(Options):
    """The record of a run's metrics."""

    metrics_file: str | None = None
    """By default, metrics.jsonl in --save or else in --tensorboard-dir."""

    peak_tflops: float | None = option(
        None, above=0, needs=("save", "tensorboard_dir", "metrics_file")
    )
    """One device's peak rate, for MFU. It is known for NVIDIA's A100, H100, H200 and B200."""


@dataclass
class KernelOptions(Options):
    """How the kernels run."""

    compile: bool = True
    """Do not use torch.compile. The first step starts sooner, and every step is slower."""

    parallel_linear_impl: Literal["megatron", "overlap", "flux"] = "megatron"
    """The linears of sequence parallelism. overlap and flux hide communication behind the matrix
    product, with PyTorch and with ByteDance's Flux. USE_FLUX_OVERLAP=1 makes flux the default."""

    flux_transpose_weight: bool = option(False, needs="parallel_linear_impl=flux")
    """Hand Flux transposed weights in the forward pass, and not in the backward pass."""


@dataclass
class MTPOptions(Options):
    """Multi-token prediction, as Hygon's fork spells it."""

    num_nextn_predict_layers: int = option(0, at_least=0, checkpoint=Role.RESTORED)
    """The number of depths, like --mtp-num-layers. Each has its own embedding and output layer."""

    mtp_loss_scale: float = option(0.3, at_least=0, needs=_WITH_MTP)
    """The weight of the depths' mean loss. The default holds for --num-nextn-predict-layers;
    --mtp-num-layers keeps its 0.1."""

    share_mtp_embedding_and_output_weight: bool = option(
        False, needs=_WITH_MTP, checkpoint=Role.RESTORED
    )
    """Let the depths use the main model's embedding and output layer, as --mtp-num-layers does."""

    recompute_mtp_norm: bool = option(False, needs=_WITH_MTP)
    """Recompute the outputs of each depth's two input norms in the backward pass."""

    recompute_mtp_layer: bool = option(False, needs=_WITH_MTP)
    """Recompute each depth's transformer layer in the backward pass."""


OPTION_GROUPS: dict[str, type[Options]] = {
    "launch": LaunchOptions,
    "scripts": ScriptOptions,
    "tokenizers": TokenizerOptions,
    "data": DataOptions,
    "resuming": ResumeOptions,
    "retention": RetentionOptions,
    "records": RecordOptions,
    "kernels": KernelOptions,
    "multi-token prediction": MTPOptions,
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


def mtp_has_own_tables(args: Namespace) -> bool:
    """Megatron's own checkpoints lack both of these flags."""
    has_depths = getattr(args, "num_nextn_predict_layers", 0) > 0
    return has_depths and not args.share_mtp_embedding_and_output_weight
