"""A model that is run a layer at a time, over all windows of a text.

Its parameters have no storage. Only the layer at work has weights, and the windows' hidden states
wait on the host.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from megatron_ext.convert.tensor_map import EMBEDDING
from megatron_ext.features.quantization.linears import stored_name
from megatron_ext.inference.evaluation import Score, Windows, summed_loss
from megatron_ext.inference.model import LanguageModel
from megatron_ext.job.start import Job

Tensors = Mapping[str, Tensor]
"""By the keys of `convert.keys`."""


@dataclass
class Window:
    labels: Tensor
    hidden: Tensor
    """The input of the next layer."""
    angles: Any


class LayerwiseModel:
    def __init__(self, job: Job) -> None:
        config = job.config.model
        builder = config.get_builder_cls()(config)
        with register_module_parameter_registration_hook(_without_storage):  # type: ignore[arg-type]
            self.gpt = builder.build_model(ProcessGroupCollection.use_mpu_process_groups()).eval()
        self.language = LanguageModel.in_job(job, [self.gpt])
        self.layers = self.gpt.decoder.layers
        self.device = torch.device(job.command.args.device)

    def embed(self, tables: Tensors, tokens: np.ndarray, length: int) -> list[Window]:
        """The windows that `evaluate` would score."""
        if len(tokens) < 2:
            return []
        spans = Windows(len(tokens), length, length)
        windows = []
        with self._holding(self.gpt, tables):
            for start, _, end in map(spans.span, range(len(spans))):
                ids = torch.from_numpy(tokens[start : end + 1].astype(np.int64)).to(self.device)
                positions = torch.arange(end - start, device=self.device)
                hidden, angles = self.language.embed(ids[None, :-1], positions[None])
                windows.append(Window(ids[1:], hidden.cpu(), angles))
        return windows

    def advance(self, layer: Any, weights: Tensors, windows: list[Window]) -> None:
        if not windows:
            return
        slots = itertools.chain(layer.named_parameters(), layer.named_buffers())
        keys = {name: stored_name(layer, name) for name, _ in slots}
        own = {name: weights[key] for name, key in keys.items() if key in weights}
        with self._holding(layer, own):
            for window in windows:
                hidden = window.hidden.to(self.device)
                window.hidden = layer(hidden, None, rotary_pos_emb=window.angles)[0].cpu()

    def score(self, tables: Tensors, windows: list[Window]) -> Score:
        """Once they have passed the last layer."""
        total = Score()
        is_tied = "output_layer.weight" not in tables
        needed = {key: tables[key] for key in tables if is_tied or key != EMBEDDING}
        with self._holding(self.gpt, needed):
            for window in windows:
                hidden = self.gpt.decoder.final_layernorm(window.hidden.to(self.device))
                loss = summed_loss(self.language, hidden[:, 0], window.labels)
                total += Score(float(loss), len(window.labels))
        return total

    @contextmanager
    def _holding(self, root: nn.Module, tensors: Tensors) -> Iterator[None]:
        before = []
        for path, tensor in tensors.items():
            owner, _, name = path.rpartition(".")
            module = root.get_submodule(owner)
            slots: Any = module._parameters if name in module._parameters else module._buffers
            before.append((slots, name, slots[name]))
            slots[name] = tensor.to(self.device, torch.float32)
        try:
            yield
        finally:
            for slots, name, empty in before:
                slots[name] = empty


def _without_storage(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)
