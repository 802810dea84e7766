"""Our own options. Each field is one flag, and its docstring is that flag's help."""

from argparse import BooleanOptionalAction, Namespace
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self


class Options:
    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        declared: Any = cls
        return cls(**{field.name: getattr(args, field.name) for field in fields(declared)})


def flag(default: Any, **argparse_meta: Any) -> Any:
    return field(default=default, metadata={"argparse_meta": argparse_meta})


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
    """Training with retrieval."""

    retro_project_dir: str | None = None
    """The folder of the chunk database, the index and the neighbours. It sets the data."""

    retro_add_retriever: bool = flag(False, action=BooleanOptionalAction)
    """Add the neighbour encoder and the chunked cross-attention. Without them, a GPT is trained
    on the same samples."""

    retro_layers: list[int] | None = None
    """The layers with cross-attention, counted from 1. By default every third: from 9 above 15
    layers, else from 6, and below 6 layers from the middle."""

    retro_chunk_length: int | None = None
    """The tokens in a chunk. By default the project's, and 64 with --mock-data."""

    retro_freeze_base: bool = False
    """Train only the encoder and the cross-attention."""

    retro_shuffle_neighbors: bool = False
    """Give each sample another one's neighbours, as a control."""

    retro_final_norm: bool = flag(True, arg_names=["--retro-no-final-norm"])
    """Leave out the decoder's final norm, as megatron-core 0.15 does."""

    retro_encoder_rotary: bool = flag(True, arg_names=["--retro-no-encoder-rotary"])
    """Leave rotary positions out of the encoder, as megatron-core 0.15 does."""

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

    retro_verify_neighbor_count: bool = flag(True, arg_names=["--retro-no-verify-neighbor-count"])
    """Do not check that every chunk has its neighbours. Those that are missing are padding."""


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
