"""From chunks of a GPT's tokens to the vectors that they are searched by.

A chunk is decoded to text and read by a Hugging Face encoder. Its vector is the mean of the last
states, of length 1, so that distances rank as cosines do.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from megatron_ext.compat import devices
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError


class Embedder:
    def __init__(
        self,
        name: str,
        gpt_tokenizer: Tokenizer,
        device: torch.device,
        max_length: int,
        batch_size: int = 128,
    ) -> None:
        self.name = name
        self.gpt_tokenizer = gpt_tokenizer
        self.device = device
        self.batch_size = batch_size
        self.embedded = 0  # Chunks so far, for the build's report.
        self.tokenizer = self._load(transformers.AutoTokenizer)
        config = self._load(transformers.AutoConfig)
        if self.tokenizer.pad_token is None or getattr(config, "is_encoder_decoder", False):
            raise UsageError(f"the embedder {name} must be an encoder with a padding token.")
        self.width: int = config.hidden_size
        self.max_length = min(max_length, getattr(config, "max_position_embeddings", max_length))

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # The hub and each file format fail in ways of their own.
            reason = " ".join(str(error).split())[:300]
            raise UsageError(f"cannot load the embedder {self.name}: {reason}") from error

    @cached_property
    def _model(self) -> Any:
        dtype = torch.float16 if devices.is_cuda(self.device) else torch.float32
        transformers.logging.disable_progress_bar()
        model = self._load(transformers.AutoModel, use_safetensors=True, dtype=dtype)
        return model.to(self.device).eval()

    def _texts(self, chunks: Sequence[np.ndarray]) -> list[str]:
        gpt = self.gpt_tokenizer
        return [gpt.detokenize(chunk[chunk != gpt.eod].tolist()) for chunk in chunks]

    def lengths(self, chunks: Sequence[np.ndarray]) -> list[int]:
        """Each chunk's length in the embedder's tokens."""
        if not chunks:
            return []
        encoded = self.tokenizer(self._texts(chunks), add_special_tokens=False, verbose=False)
        return [len(ids) for ids in encoded["input_ids"]]

    @torch.no_grad()
    def __call__(self, chunks: Sequence[np.ndarray]) -> np.ndarray:
        texts = self._texts(chunks)
        vectors = np.empty((len(chunks), self.width), np.float32)
        by_length = np.argsort([len(text) for text in texts], kind="stable")  # For less padding.
        for first in range(0, len(texts), self.batch_size):
            rows = by_length[first : first + self.batch_size]
            inputs = self.tokenizer(
                [texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=self.max_length,
                return_tensors="pt",
            ).to(self.device)
            states = self._model(**inputs).last_hidden_state.float()
            summed = (states * inputs["attention_mask"][..., None]).sum(dim=1)
            vectors[rows] = torch.nn.functional.normalize(summed, dim=1).cpu().numpy()
        self.embedded += len(chunks)
        return vectors
