"""Optimizers beyond Adam and SGD: Muon and its kin from emerging-optimizers, and users' own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.training.callbacks import Callback

from megatron_ext import registry
from megatron_ext.arguments.exclusive import FSDP
from megatron_ext.compat import emerging
from megatron_ext.compat.patch import applied
from megatron_ext.feature import Feature
from megatron_ext.launch.machine import Machine
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.preflight.toy import Toy


class Optimizers(Feature):
    name = "optimizers"
    switch = "optimizer"

    def is_on(self) -> bool:
        return (
            self.args.optimizer not in ("adam", "sgd") or self.args.optimizer in registry.OPTIMIZERS
        )

    def adapt(self) -> None:
        """In fp32, Megatron's sharding of these stops at an assertion. It only saves memory."""
        args = self.args
        is_sharded = args.use_distributed_optimizer or args.optimizer.startswith("dist_")
        if (
            args.bf16
            or args.fp16
            or args.use_megatron_fsdp
            or args.optimizer in registry.OPTIMIZERS
        ):
            return
        if is_sharded:
            self.command.notices.append(
                f"{self.command.spell('optimizer')} is sharded only with --bf16. Here each rank "
                "keeps all of its state."
            )
            args.optimizer = args.optimizer.removeprefix("dist_")
            self.command.drop("use_distributed_optimizer")
            self.command.drop("overlap_param_gather")

    def fit(self, machine: Machine) -> None:
        if self.args.optimizer not in registry.OPTIMIZERS and not machine.has(
            "emerging_optimizers"
        ):
            self.command.problems.append(
                f"{self.command.spell('optimizer')} needs emerging-optimizers. Install the muon "
                "extra: pip install '.[muon]' in megatron_ext's folder."
            )

    def problems(self) -> Iterator[str]:
        subject = self.command.spell("optimizer")
        if self.args.optimizer in ("adam", "sgd"):
            yield f"{subject} is Megatron's own. Register yours under another name."
        else:
            yield from self.command.refusing("fp16 optimizer_cpu_offload", subject)
        if (
            self.args.optimizer in registry.OPTIMIZERS
        ):  # Megatron shards only Adam, SGD and Muon's kin.
            yield from self.command.refusing(f"use_distributed_optimizer {FSDP}", subject)

    def callbacks(self, run: Run) -> dict[str, Callback]:
        name = self.args.optimizer
        if build := registry.OPTIMIZERS.get(name):
            run.stack.enter_context(applied(emerging.own_optimizer(name, build)))
        else:
            run.stack.enter_context(applied(emerging.emerging_optimizers()))
        return {}

    def shrink(self, toy: "Toy") -> None:
        is_registered = self.args.optimizer in registry.OPTIMIZERS
        if not (is_registered or Machine.detect().has("emerging_optimizers")):
            toy.leave_out("optimizer layer_wise_param_layout")
