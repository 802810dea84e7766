"""What goes into a model's layers, from the parts that a GPT and a hybrid model both have."""

from typing import Any

from torch import Tensor


def embed(model: Any, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
    """The first layer's input, and the angles that all layers rotate by, for whole sequences."""
    embedded = model.embedding(tokens, positions)
    rotary = getattr(model, "rotary_pos_emb", None)  # Latent attention has its own.
    angles = rotary(tokens.shape[1]) if rotary else None
    return embedded, angles[0] if isinstance(angles, tuple) else angles  # YaRN adds its scale.
