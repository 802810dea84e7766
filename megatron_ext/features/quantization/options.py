"""The options of quantize. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass

from megatron_ext.arguments.options import Options, option
from megatron_ext.convert.options import DTYPES
from megatron_ext.features.quantization.linears import KINDS


@dataclass
class SchemeOptions(Options):
    """What is quantized, and how."""

    scheme: str | None = option(None, choices=["w8a8", "w8a16", "w4a16", "fp8"])
    """The bits of the weights and of the activations. fp8 is E4M3 for both."""

    weight_scales: str | None = option(None, choices=["channel", "group", "tensor"])
    """What has a scale of its own. By default each output channel, for w4a16 each group, and
    for static fp8 with experts each tensor."""

    group_size: int | None = option(None, above=0)
    """The weights in a group. By default, the largest of 128, 64 and 32 that fits every linear."""

    activation_scales: str | None = option(None, choices=["token", "tensor", "static"])
    """Found at run time for each token or for a whole tensor, or fixed for each linear. By default
    token, and static for a model that was trained with clamps on its inputs."""

    linears: list[str] = option(list(KINDS), choices=KINDS)
    """The kinds to quantize. Experts count as fc1 and fc2."""

    skip_layers: list[str] | None = None
    """Layers to leave as they are, counted from 0. 11 is a whole layer, and 11:fc2 one kind."""


@dataclass
class CalibrationOptions(Options):
    """The activations' ranges, for smoothing and for static scales."""

    calibration_data: str | None = None
    """Text, JSONL with "text" or conversations, or the prefix of a tokenized corpus."""

    calibration_samples: int = option(128, above=0)
    """The windows of --seq-length tokens to take from its start."""

    calibration_percentile: float = option(100.0, at_least=99, at_most=100)
    """A channel's range is this percentile of its magnitudes. 100 is the largest."""

    calibration_statistics: str | None = None
    """An earlier --output for the same model, whose ranges are used in place of data."""

    smoothing_alpha: float = option(0.5, at_least=0, at_most=1)
    """SmoothQuant's alpha: how much of the activations' outliers moves into the weights."""

    smoothing: bool = True
    """Do not smooth."""


@dataclass
class ResultOptions(Options):
    """The folder to write, and the report on it."""

    output: str | None = None
    """A new folder."""

    dtype: str = option("source", choices=DTYPES)
    """Of the scales and of what is not quantized. source is that of the model that was imported,
    or else the run's."""

    max_shard_mb: float = option(2000, above=0)
    """The largest safetensors file, in millions of bytes. One is held in memory at a time."""

    text: str | None = None
    """The data for the perplexity. By default, what follows the samples in --calibration-data."""

    max_tokens: int = option(16384, above=0)
    """Score at most this many of its tokens."""

    seq_length: int | None = option(None, above=0)
    """The tokens in a window. By default, the length that the model was trained at, up to 512."""

    json: bool = False
    """Print the report as one JSON object."""
