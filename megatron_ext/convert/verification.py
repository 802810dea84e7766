"""`--verify`: compares a checkpoint's logits with those of transformers.

Matching shapes prove little: a wrong RoPE base or order of heads shows only in the logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from megatron_ext.convert.hf_config import is_classifier, load_json
from megatron_ext.convert.released.formats import text_config
from megatron_ext.inference.loading import open_checkpoint

_BATCH = 2
_LENGTH = 128


def logit_difference(checkpoint: Path, hf_folder: Path, *more_flags: str) -> float:
    """The largest difference, in fp32, on seeded random tokens. The models are loaded in turn."""
    # transformers' own reader stumbles over a byte-order mark, which the import has accepted.
    values = load_json(hf_folder / "config.json")
    if "text_config" not in values:  # It needs the whole of a multimodal model.
        values = text_config(values)
    config = transformers.AutoConfig.for_model(**values)
    scores = is_classifier(values)
    kind: Any = transformers.AutoModelForCausalLM
    if scores:
        kind = transformers.AutoModelForSequenceClassification
    with torch.no_grad(), _without_load_report():
        theirs = kind.from_pretrained(
            hf_folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
        ).eval()
        sizes = theirs.config.get_text_config()
        shape = (_BATCH, min(_LENGTH, sizes.max_position_embeddings))
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(sizes.vocab_size, shape, generator=seeded)
        if scores:  # At every position, and not only at the last.
            expected = theirs.score(theirs.base_model(tokens, use_cache=False).last_hidden_state)
        else:
            expected = theirs(tokens, use_cache=False).logits
        del theirs
    with open_checkpoint(str(checkpoint), "--device", "cpu", *more_flags, scores=scores) as ours:
        gpt: Any = ours.gpt
        found = gpt.score(ours.hidden(tokens)).transpose(0, 1) if scores else ours.logits(tokens)
        return float((found - expected).abs().max())


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Hide transformers' list of the MTP depths' tensors. Real gaps show in the logits."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def verify(checkpoint: Path, hf_folder: Path, tolerance: float, *more_flags: str) -> None:
    difference = logit_difference(checkpoint, hf_folder, *more_flags)
    verdict = f"the logits differ from transformers' by up to {difference:.1e}"
    if not difference <= tolerance:  # Also when it is NaN.
        raise SystemExit(f"error: {verdict}, beyond --tolerance {tolerance}. The output is kept.")
    print(f"verified: {verdict}.")
