"""The policy as the run began, for a KL penalty.

Only the weights that training changes are copied. With LoRA those are the adapters, so the base
serves as the reference. The copies are saved with each checkpoint, which so needs no other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.files.versions import require_known_version

VERSION = 1


class Reference(Callback):
    def on_data_init_start(self, context: CallbackContext) -> None:
        """A resumed run then loads the true ones."""
        self.gpt = unwrap_model(context.model[0])
        trained = [(name, each) for name, each in self.gpt.named_parameters() if each.requires_grad]
        biases = [each for each in self.gpt.named_buffers() if each[0].endswith("expert_bias")]
        self.live = [each for name, each in trained + biases if not name.startswith("critic.")]
        self.copies = [each.detach().clone() for each in self.live]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the policy is the reference. No weight is moved."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for place, tensor in enumerate(self.live):
            tensor.data, self.copies[place] = self.copies[place], tensor.data

    def _shards(self) -> dict[str, Any]:
        """Described as the policy's own weights are, so that any layout can load them."""
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        addresses = {copy.data_ptr() for copy in self.copies}
        with self.in_place():
            shards = self.gpt.sharded_state_dict(metadata={"dp_cp_group": group})
            kept = {}
            for name, shard in shards.items():
                data = getattr(shard, "data", None)
                if isinstance(data, Tensor) and data.data_ptr() in addresses:
                    shard.data = data.detach()  # The parameter is about to be the policy's again.
                    kept[name] = shard
        return kept

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "weights": self._shards()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_known_version(state["version"], VERSION, "the reference")
        for name, shard in self._shards().items():
            shard.data.copy_(state["weights"][name])
