"""Latent attention and multi-token prediction from the DeepSeek-V3 report (arXiv 2412.19437).

Plain torch, one document at a time, with none of Megatron's or our modules.
"""

import torch
import torch.nn.functional as F

HEADS, CONTENT, ROTARY, LATENT = 4, 8, 4, 16


def norm(hidden, gain):
    return hidden * (hidden.square().mean(dim=-1, keepdim=True) + 1e-5).rsqrt() * gain


def rotate(vectors):
    """Neighbouring channels are one complex number, turned by position times frequency."""
    frequencies = 10000 ** -(torch.arange(0, ROTARY, 2) / ROTARY)
    turns = torch.exp(1j * torch.arange(len(vectors))[:, None, None] * frequencies)
    return torch.view_as_real(torch.complex(vectors[..., ::2], vectors[..., 1::2]) * turns).flatten(
        2
    )


def layer(weights, prefix, hidden):
    def w(name):
        return weights[f"{prefix}.{name}.weight"]

    def expand(latent, kind):
        latent = norm(latent, w(f"self_attention.{kind}_layernorm"))
        return (latent @ w(f"self_attention.linear_{kind}_up_proj").T).unflatten(1, (HEADS, -1))

    inputs = norm(hidden, w("input_layernorm"))
    query = expand(inputs @ w("self_attention.linear_q_down_proj").T, "q")
    latent = inputs @ w("self_attention.linear_kv_down_proj").T
    key, value = expand(latent[:, :LATENT], "kv").split(CONTENT, dim=2)
    scores = torch.einsum("qhc,khc->hqk", query[..., :CONTENT], key) + torch.einsum(
        "qhc,kc->hqk", rotate(query[..., CONTENT:]), rotate(latent[:, None, LATENT:])[:, 0]
    )
    future = torch.ones(len(hidden), len(hidden)).triu(1).bool()
    attention = (scores / (CONTENT + ROTARY) ** 0.5).masked_fill(future, -torch.inf).softmax(dim=2)
    mixed = torch.einsum("hqk,khc->qhc", attention, value).flatten(1)
    hidden = hidden + mixed @ w("self_attention.linear_proj").T
    gate, up = (norm(hidden, w("pre_mlp_layernorm")) @ w("mlp.linear_fc1").T).chunk(2, dim=1)
    return hidden + (F.silu(gate) * up) @ w("mlp.linear_fc2").T


def token_losses(weights, tokens, labels, label_is_next_documents, layers, depths):
    """The losses of one document's tokens: the main model's, and then each depth's."""
    embedding, head = weights["embedding.word_embeddings.weight"], weights["output_layer.weight"]
    hidden = embedding[tokens]
    for index in range(layers):
        hidden = layer(weights, f"decoder.layers.{index}", hidden)
    hidden = norm(hidden, weights["decoder.final_layernorm.weight"])
    losses = [F.cross_entropy(hidden @ head.T, labels, reduction="none")]
    end = len(tokens) - label_is_next_documents
    for depth in range(1, depths + 1):
        # Position i is given token i + depth, and predicts token i + depth + 1.
        prefix, count = f"mtp.layers.{depth - 1}", max(0, end - depth)
        if count == 0:
            losses.append(torch.zeros(0))
            continue
        table = weights.get(f"{prefix}.embedding.word_embeddings.weight", embedding)
        ahead = norm(table[tokens[depth:end]], weights[f"{prefix}.enorm.weight"])
        joined = torch.cat([ahead, norm(hidden[:count], weights[f"{prefix}.hnorm.weight"])], dim=1)
        hidden = joined @ weights[f"{prefix}.eh_proj.weight"].T
        hidden = layer(weights, f"{prefix}.mtp_model_layer", hidden)
        hidden = norm(hidden, weights[f"{prefix}.final_layernorm.weight"])
        logits = hidden @ weights.get(f"mtp_heads.{depth - 1}.weight", head).T
        losses.append(F.cross_entropy(logits, labels[depth:end], reduction="none"))
    return losses
