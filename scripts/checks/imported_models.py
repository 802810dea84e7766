"""Import real models, and hold their logits, perplexity and greedy tokens against transformers'."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_ext import cli
from megatron_ext.compat.imports import import_megatron

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
WINDOW, PROMPT, NEW_TOKENS = 1024, 32, 64


@torch.no_grad()
def reference_perplexity(reference: Any, ids: torch.Tensor) -> float:
    total = 0.0
    for start in range(0, len(ids) - 1, WINDOW):
        window = ids[start : start + WINDOW + 1]
        logits = reference(window[None, :-1], use_cache=False).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum"))
    return math.exp(total / (len(ids) - 1))


def compare(name: str, folder: Path, text: str, most: int | None) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from megatron_ext.inference.evaluation import Windows, score
    from megatron_ext.inference.generation import Generator
    from megatron_ext.inference.loading import open_checkpoint
    from megatron_ext.inference.options import DecodingOptions

    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text)[:most])
    with open_checkpoint(folder, "--device", "cpu") as model, torch.no_grad():
        first = ids[None, :WINDOW]
        difference = (model.logits(first) - reference(first).logits).abs().max()
        print(f"{name}: logits within {difference:.1e}", flush=True)

        lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
        theirs = reference.generate(first[:, :PROMPT], do_sample=False, **lengths)[0, PROMPT:]
        ours = Generator(model, DecodingOptions(**lengths))([ids[:PROMPT].tolist()])[0][0]  # type: ignore[arg-type]
        print(f"  {NEW_TOKENS} greedy tokens equal: {ours.tokens == theirs.tolist()}", flush=True)

        tokens = np.array(model.encode(text, "the text")[:most])
        found = score(model, tokens, Windows(len(tokens), WINDOW, WINDOW))
    print(f"  perplexity on {found.tokens:,} tokens: {found.perplexity:.4f}", flush=True)
    print(f"  transformers': {reference_perplexity(reference, ids):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders")
    parser.add_argument("--max-tokens", type=int, help="read only this much of the text")
    options = parser.parse_args()
    import_megatron()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "checkpoint")
            cli.main(["import-hf", name, str(folder)])
            compare(name, folder, options.text.read_text("utf-8"), options.max_tokens)


if __name__ == "__main__":
    main()
