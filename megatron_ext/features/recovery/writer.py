"""Writes a torch distributed checkpoint from a thread, from copies that training cannot change."""

import threading
from concurrent.futures import Future
from datetime import timedelta
from io import BytesIO
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlanner
from torch.distributed.checkpoint.state_dict_saver import save

from megatron_ext.compat import devices


class BackgroundWriter:
    def __init__(self, timeout: timedelta) -> None:
        # The thread must not use a group of the loop's.
        self.group = dist.new_group(backend="gloo", timeout=timeout)
        self.buffers: dict[Any, torch.Tensor] = {}
        """Kept from save to save: new pages cost more than the copy does."""
        self.thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # After a crash. A thread that is left inside torch would abort the process as it exits.
        if self.thread:
            self.thread.join(timeout=60)

    def submit(self, state_dict: Any, storage_writer: Any, planner: Any = None) -> Future[Any]:
        """Takes the arguments of `torch.distributed.checkpoint.save`."""
        planner = planner or DefaultSavePlanner()
        planner.set_up_planner(state_dict, storage_writer.storage_meta(), dist.get_rank() == 0)
        plan = planner.create_local_plan()
        copies = {
            item.index: self._copy(item.index, planner.resolve_data(item)) for item in plan.items
        }
        self.buffers = {index: each for index, each in copies.items() if torch.is_tensor(each)}
        if any(each.is_pinned() for each in self.buffers.values()):
            torch.cuda.synchronize()
        planner.state_dict = {}  # It may hold tensors that were made on the device for this save.
        frozen = _Frozen(planner, plan, copies)
        future: Future[Any] = Future()

        def write() -> None:
            try:
                options = {"storage_writer": storage_writer, "process_group": self.group}
                future.set_result(save({}, planner=frozen, **options))
            except BaseException as error:  # torch's checkpoints raise one that is no Exception.
                future.set_exception(error)

        # With this, torch's writer would start CUDA in the thread, on the node's first GPU.
        storage_writer.per_thread_copy_ahead = 0
        self.thread = threading.Thread(target=write, name="checkpoint writer", daemon=True)
        self.thread.start()
        return future

    def _copy(self, index: Any, data: torch.Tensor | BytesIO) -> torch.Tensor | BytesIO:
        if isinstance(data, BytesIO):  # An object, which has just been pickled.
            return data
        buffer = self.buffers.get(index)
        if buffer is None or (buffer.shape, buffer.dtype) != (data.shape, data.dtype):
            buffer = devices.host_buffer_for(data)
        return buffer.copy_(data.detach(), non_blocking=True)


class _Frozen(SavePlanner):
    """Another planner's plan and data, as they were at one moment."""

    def __init__(self, planner: SavePlanner, plan: Any, copies: dict[Any, Any]) -> None:
        self.planner = planner
        self.plan = plan
        self.copies = copies

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        """The other planner has been set up."""

    def create_local_plan(self) -> Any:
        return self.plan

    def create_global_plan(self, all_plans: Any) -> Any:
        return self.planner.create_global_plan(all_plans)

    def finish_plan(self, new_plan: Any) -> Any:
        return self.planner.finish_plan(new_plan)

    def resolve_data(self, write_item: Any) -> Any:
        return self.copies[write_item.index]
