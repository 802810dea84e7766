"""Retro's options. Each field is one flag, and its docstring is its help."""

from argparse import BooleanOptionalAction
from dataclasses import dataclass
from typing import Any

from megatron_ext.arguments.options import InToy, Options, Role, Use, option
from megatron_ext.features.retro.config import RetroConfig

_ALSO_INFERENCE = (Use.TRAIN, Use.INFERENCE)


def _of_retrieval(default: Any, **facts: Any) -> Any:
    return option(default, needs="retro_add_retriever", **facts)


@dataclass
class RetroOptions(Options):
    """Training with retrieval."""

    retro_project_dir: str | None = option(None, checkpoint=Role.RESTORED, uses=_ALSO_INFERENCE)
    """The folder of the chunk database, the index and the neighbours. It sets the data."""

    retro_add_retriever: bool = option(False, checkpoint=Role.SHAPE, action=BooleanOptionalAction)
    """Add the neighbour encoder and the chunked cross-attention. Without them, a GPT is trained
    on the same samples."""

    retro_layers: list[int] | None = _of_retrieval(
        None, at_least=1, checkpoint=Role.SHAPE, toy=InToy.DROPPED
    )
    """The layers with cross-attention, counted from 1. By default every third: from 9 above 15
    layers, else from 6, and below 6 layers from the middle."""

    retro_chunk_length: int | None = option(None, at_least=1, checkpoint=Role.MEANING)
    """The tokens in a chunk. By default the project's, and 64 with --mock-data."""

    retro_freeze_base: bool = _of_retrieval(False)
    """Train only the encoder and the cross-attention."""

    retro_shuffle_neighbors: bool = _of_retrieval(False)
    """Give each sample another one's neighbours, as a control."""

    retro_final_norm: bool = _of_retrieval(
        True, checkpoint=Role.SHAPE, arg_names=["--retro-no-final-norm"]
    )
    """Leave out the decoder's final norm, as megatron-core 0.15 does."""

    retro_encoder_rotary: bool = _of_retrieval(
        True, checkpoint=Role.MEANING, arg_names=["--retro-no-encoder-rotary"]
    )
    """Leave rotary positions out of the encoder, as megatron-core 0.15 does."""

    retro_cyclic_train_iters: int | None = option(None, at_least=1, toy=InToy.DROPPED)
    """The number of steps, with the cyclic data loader."""

    retro_encoder_layers: int = _of_retrieval(
        RetroConfig.retro_encoder_num_layers, at_least=1, checkpoint=Role.SHAPE, toy=2
    )
    """The layers of the neighbour encoder."""

    retro_encoder_hidden_dropout: float = _of_retrieval(
        RetroConfig.retro_encoder_hidden_dropout, at_least=0, below=1
    )
    """The encoder's hidden dropout."""

    retro_encoder_attention_dropout: float = _of_retrieval(
        RetroConfig.retro_encoder_attention_dropout, at_least=0, below=1
    )
    """The encoder's attention dropout."""

    retro_num_neighbors: int = _of_retrieval(
        RetroConfig.retro_num_neighbors, at_least=1, checkpoint=Role.MEANING, uses=_ALSO_INFERENCE
    )
    """The neighbours retrieved for each chunk."""

    retro_num_retrieved_chunks: int = _of_retrieval(
        RetroConfig.retro_num_retrieved_chunks, at_least=1, checkpoint=Role.MEANING
    )
    """The chunks in each neighbour: the match and its continuation."""

    retro_attention_gate: float = _of_retrieval(
        RetroConfig.retro_attention_gate, at_least=0, checkpoint=Role.MEANING, uses=_ALSO_INFERENCE
    )
    """The multiplier of the cross-attention's output."""

    retro_verify_neighbor_count: bool = _of_retrieval(
        True, arg_names=["--retro-no-verify-neighbor-count"]
    )
    """Do not check that every chunk has its neighbours. Those that are missing are padding."""

    show_neighbors: bool = option(False, uses=(Use.INFERENCE,))
    """Print each chunk and the neighbours that it was given, on standard error."""
