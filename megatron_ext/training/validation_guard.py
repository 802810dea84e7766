"""Upstream validates whether or not there is data to do it on, and crashes if there is none."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.errors import print_notices


class ValidationGuard(Callback):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_data = False

    def watching(self, provider: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(provider)
        def provide(*args: Any, **kwargs: Any) -> Any:
            train, valid, test = provider(*args, **kwargs)
            self.has_data |= valid is not None
            return train, valid, test

        return provide

    def on_train_start(self, context: CallbackContext) -> None:
        # Only some ranks build datasets.
        anyone_has_data = torch.tensor(int(self.has_data), device=self.device)
        dist.all_reduce(anyone_has_data)
        if context.train_state.do_valid and not anyone_has_data:
            context.train_state.do_valid = False
            if dist.get_rank() == 0:
                print_notices(["there is no validation data, so there will be no validation."])
