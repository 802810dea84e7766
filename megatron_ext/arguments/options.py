"""Our own options. Each field is one flag, and its docstring is that flag's help."""

from argparse import Namespace
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self


class Options:
    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        declared: Any = cls
        return cls(**{field.name: getattr(args, field.name) for field in fields(declared)})


@dataclass
class LaunchOptions(Options):
    """Where the run happens, and how its processes find each other."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one. cpu runs a GPU command here, and lists what it swapped."""

    rank: int | None = None
    """This process's rank among all processes. By default, the launcher's."""

    world_size: int | None = None
    """The number of processes on all nodes together. By default, the launcher's."""

    dist_url: str = "env://"
    """Where the ranks meet: tcp://HOST:PORT, file:///PATH, or env:// for MASTER_ADDR and
    MASTER_PORT."""

    auto_resume: bool = False
    """Continue from --save once it holds a checkpoint. Until then, --load and --finetune apply."""

    verbose: bool = False
    """Show Megatron's dump of all arguments, its start-up messages and its library warnings."""


@dataclass
class ScriptOptions(Options):
    """Where else settings come from."""

    config: list[str] | None = field(
        default=None,
        metadata={"argparse_meta": {"action": "append", "nargs": None, "metavar": "FILE"}},
    )
    """A YAML file of flags, or the name of a recipe. Repeatable: later files win, and typed flags
    win over all."""

    megatron_version: str | None = None
    """The release that this script was written for, from 0.10. Restores its defaults."""


@dataclass
class TokenizerOptions(Options):
    """Additions to any tokenizer."""

    extra_vocab_size: int = 0
    """Embedding rows to add to the tokenizer's vocabulary, before it is padded."""

    eod_token: str | None = None
    """The token that ends a document, as its text or its id. By default, the tokenizer's own."""


@dataclass
class DataOptions(Options):
    """The checks on a run's data."""

    allow_tokenizer_mismatch: bool = False
    """Train on data that its .meta.json says was made with another tokenizer."""


@dataclass
class RetroOptions(Options):
    """Retro's training flags. They parse, but a run that uses them is refused as not available."""

    retro_project_dir: str | None = None
    """The folder of the chunk database, the index and the neighbours."""

    retro_add_retriever: bool = False
    """Add the neighbour encoder and the chunked cross-attention."""

    retro_cyclic_train_iters: int | None = None
    """The number of steps, with the cyclic data loader."""

    retro_encoder_layers: int = 2
    """The layers of the neighbour encoder."""

    retro_encoder_hidden_dropout: float = 0.1
    """The encoder's hidden dropout."""

    retro_encoder_attention_dropout: float = 0.1
    """The encoder's attention dropout."""

    retro_num_neighbors: int = 2
    """The neighbours retrieved for each chunk."""

    retro_num_retrieved_chunks: int = 2
    """The chunks in each neighbour: the match and its continuation."""

    retro_attention_gate: float = 1.0
    """The multiplier of the cross-attention's output."""

    retro_verify_neighbor_count: bool = field(
        default=True,
        metadata={"argparse_meta": {"arg_names": ["--retro-no-verify-neighbor-count"]}},
    )
    """Do not check that every chunk has its neighbours."""


@dataclass
class KernelOptions(Options):
    """How the kernels run."""

    compile: bool = True
    """Do not use torch.compile. The first step starts sooner, and every step is slower."""

    parallel_linear_impl: Literal["megatron", "overlap", "flux"] = "megatron"
    """The linears of sequence parallelism. overlap and flux hide communication behind the matrix
    product, with PyTorch and with ByteDance's Flux. USE_FLUX_OVERLAP=1 makes flux the default."""

    flux_transpose_weight: bool = False
    """Hand Flux transposed weights in the forward pass, and not in the backward pass."""


@dataclass
class MTPOptions(Options):
    """Multi-token prediction, as Hygon's fork spells it."""

    num_nextn_predict_layers: int = 0
    """The number of depths, like --mtp-num-layers. Each has its own embedding and output layer."""

    mtp_loss_scale: float = 0.3
    """The weight of the depths' mean loss. The default holds for --num-nextn-predict-layers;
    --mtp-num-layers keeps its 0.1."""

    share_mtp_embedding_and_output_weight: bool = False
    """Let the depths use the main model's embedding and output layer, as --mtp-num-layers does."""

    recompute_mtp_norm: bool = False
    """Recompute the outputs of each depth's two input norms in the backward pass."""

    recompute_mtp_layer: bool = False
    """Recompute each depth's transformer layer in the backward pass."""


@dataclass
class ProfilerOptions(Options):
    """More ways to use --profile."""

    profile_dir: str | None = None
    """Write a Chrome trace for each profiled rank into this folder."""

    use_hip_profiler: bool = False
    """Start and stop roctracer around the profiled steps, on ROCm and DTK."""


def mtp_has_own_tables(args: Namespace) -> bool:
    return args.num_nextn_predict_layers > 0 and not args.share_mtp_embedding_and_output_weight


OPTION_GROUPS: dict[str, type[Options]] = {
    "launch": LaunchOptions,
    "scripts": ScriptOptions,
    "tokenizers": TokenizerOptions,
    "data": DataOptions,
    "kernels": KernelOptions,
    "multi-token prediction": MTPOptions,
    "profilers": ProfilerOptions,
    "Retro": RetroOptions,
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
