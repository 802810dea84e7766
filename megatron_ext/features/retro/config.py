"""A transformer's config, with Retro's settings."""

from dataclasses import dataclass

from megatron.core.transformer import TransformerConfig


def default_retro_layers(layers: int) -> list[int]:
    first = 9 if layers > 15 else 6 if layers >= 6 else layers // 2 + 1
    return list(range(first, layers + 1, 3))


@dataclass
class RetroConfig(TransformerConfig):
    """The config of a Retro model."""

    retro_project_dir: str | None = None
    """The folder of the chunk database, the index and the neighbours."""
    retro_block_size: int | None = None
    """The chunks in each of the project's files."""
    retro_chunk_length: int | None = None
    """The tokens in a chunk."""
    retro_encoder_num_layers: int = 2
    retro_encoder_hidden_dropout: float = 0.1
    retro_encoder_attention_dropout: float = 0.1
    retro_neighbor_dirs: dict[str, str | None] | None = None
    """For train, valid and test: the folder under query/ that holds the neighbours."""
    retro_num_neighbors: int = 2
    retro_num_retrieved_chunks: int = 2
    """The chunks in a neighbour: the match and its continuation."""
    retro_split_preprocessing: str | None = None
    """The split that the project was built with. Required."""
    retro_verify_neighbor_count: bool = True
    retro_layers: list[int] | None = None
    """The layers with cross-attention, counted from 1. By default, every third from 6 or 9."""
    retro_attention_gate: float = 1.0
    """The multiplier of the cross-attention's output."""
    retro_final_norm: bool = True
    """Whether the decoder ends in a norm, as a GPT does."""
    retro_encoder_rotary: bool = True
    """Whether a model with rotary positions also has them in its encoder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.retro_split_preprocessing is None:
            raise ValueError("RetroConfig needs retro_split_preprocessing, such as '98,2,0'")

    @property
    def retro_retrieved_length(self) -> int | None:
        """The tokens in a neighbour."""
        return self.retro_chunk_length and self.retro_chunk_length * self.retro_num_retrieved_chunks

    @property
    def cross_attention_layers(self) -> list[int]:
        return sorted(set(self.retro_layers or default_retro_layers(self.num_layers)))
