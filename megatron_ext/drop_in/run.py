"""A script's call of upstream's `pretrain()`, made into a job of ours."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from megatron.training.callbacks import CallbackManager
from megatron.training.models.base import compose_hooks
from megatron.training.models.gpt import GPTModelBuilder

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.compat import scripts
from megatron_ext.errors import RunStopped, dests_of, reporting_mistakes
from megatron_ext.feature import Feature
from megatron_ext.job.inputs import open_inputs
from megatron_ext.job.model_config import (
    add_model_hooks,
    choose_compilation,
    choose_model,
    embedding_ranks,
)
from megatron_ext.job.start import join, quiet_for
from megatron_ext.job.vocabulary import padded_rows
from megatron_ext.launch.machine import Machine
from megatron_ext.models.builder import GPTConfig
from megatron_ext.rules.support import not_in_local_layers
from megatron_ext.rules.upstream import Configs, finalized
from megatron_ext.toolkit.callers_model import BuiltByCaller
from megatron_ext.training.report import Pace
from megatron_ext.training.run import equip
from megatron_ext.training.validation import ValidationGuard

WAY_OUT = "megatron_ext.pretrain can do it, with your data and forward step."
_OUR_MODEL = "They work if you leave the model to Megatron's builder, or to megatron_ext.pretrain."
_OF_OUR_MODEL = "parallel_linear_impl flux_transpose_weight recompute_mtp_norm recompute_mtp_layer"
_UPSTREAMS_CONFIGS = ("GPTModelConfig", "HybridModelConfig")
_SPECS = ("transformer_layer_spec", "mtp_layer_spec", "hybrid_stack_spec")
_SCRIPTS_FUNCTIONS = ("forward_step_func", "model_provider", "train_valid_test_dataset_provider")


class ScriptRun:
    def __init__(
        self, command: Command, machine: Machine, call: dict[str, Any], stack: ExitStack
    ) -> None:
        """`call` has the arguments of `pretrain()`. `stack` is closed when that ends."""
        self.command = command
        self.args = command.args
        self.machine = machine
        self.call = call
        self.stack = stack
        self.config = call["cfg_container"]
        if not self.args.verbose:
            stack.enter_context(quiet_for(command))
        choose_compilation(command, machine)
        self._leave_the_task_to_the_script()
        self._choose_model()
        self._keep_the_configs_vocabulary()
        command.reads_data &= self.config.data.dataset is not None
        inputs = open_inputs(command, Configs(self.config, finalized(self.config, command)))
        self.job = join(command, inputs, machine, stack)

    def _note(self, dests: Iterable[str], reason: str, way_out: str) -> None:
        if flags := ", ".join(map(self.command.spell, dests)):
            self.command.notices.append(f"{flags}: no effect in a script that {reason}. {way_out}")

    def _leave_the_task_to_the_script(self) -> None:
        task = self.command.task
        if task.is_on():
            self.command.features.remove(task)
            own = [dest for group in task.option_groups() for dest in group.facts()]
            self._note(filter(self.command.changed, own), "brings its own data", WAY_OUT)

    def _choose_model(self) -> None:
        model = self.config.model
        provider = self.call["model_provider"]
        kind = type(model)
        is_upstreams = (
            kind.__module__.startswith("megatron.") and kind.__name__ in _UPSTREAMS_CONFIGS
        )
        has_own_layers = any(getattr(model, name, None) for name in _SPECS) and not self.args.spec
        if is_upstreams and not (provider or has_own_layers):
            choose_model(self.command, self.config, self.machine)
            return

        self._note_what_needs_our_model()
        builder = model.get_builder_cls()
        has_local_layers = issubclass(builder, GPTModelBuilder) and not (provider or has_own_layers)
        if has_local_layers and self.args.transformer_impl == "torch":
            lacking = not_in_local_layers(self.command)
            self.command.problems += [
                f"this script's builder makes Megatron's local layers: {problem} {_OUR_MODEL}"
                for problem in lacking
                if "num_nextn_predict_layers" not in dests_of([problem])
            ]
        self.command.features.append(BuiltByCaller(self.command, provider or builder))
        add_model_hooks(self.command, self.config)
        if provider:  # Upstream runs a config's hooks only when it builds from the config.
            self._change_arguments("training:get_model", self._hook_provider)

    def _note_what_needs_our_model(self) -> None:
        command = self.command
        args = self.args
        dests = [*filter(command.changed, _OF_OUR_MODEL.split())]
        if args.transformer_impl == "torch" and command.given("transformer_impl"):
            dests.append("transformer_impl")
        if args.normalization == "LightopRMSNorm" and self.machine.has("lightop"):
            dests.append("normalization")
        for feature in command.active:
            if type(feature).model_config is not Feature.model_config and command.given(
                feature.switch
            ):
                dests.append(feature.switch)
        self._note(dests, "builds its own model", _OUR_MODEL)
        if mtp_has_own_tables(args):
            command.notices.append(
                f"WARNING: {command.spell('num_nextn_predict_layers')} asks for tables of each "
                "depth's own, but this script builds its own model, and Megatron's depths share "
                f"the model's. {_OUR_MODEL}"
            )

    def _hook_provider(self, arguments: dict[str, Any]) -> None:
        provider = arguments["model_provider_func"]
        hook = compose_hooks(self.config.model.pre_wrap_hooks)
        arguments["model_provider_func"] = lambda **place: hook([provider(**place)])[0]

    def _keep_the_configs_vocabulary(self) -> None:
        model = self.config.model
        rows = getattr(model, "vocab_size", None)
        if not rows or rows in (self.args.vocab_size, self.args.padded_vocab_size):
            return
        if model.should_pad_vocab:
            rows = padded_rows(self.args, rows, self.args.tensor_model_parallel_size)
        self.command.override("padded_vocab_size", rows, "the script's config")

    def _change_arguments(self, target: str, change: Callable[[dict[str, Any]], None]) -> None:
        self.stack.enter_context(scripts.with_arguments(target, change).applied())

    def callbacks(self) -> CallbackManager:
        """The script's and ours. This also sets up what `train` passes to `pretrain()`."""
        given = self.call["callbacks"]
        manager = given if isinstance(given, CallbackManager) else CallbackManager()
        self.job.summary["data"] = "from the script's dataset provider"
        guard = ValidationGuard(torch.device(self.args.device))
        # A script that has its own evaluation may well have no data for it.
        first = [Pace(self.config)] if self.call["run_eval"] else [guard, Pace(self.config)]
        run = equip(self.job, self.stack, first, [] if given is manager else given or [])
        manager.add(run.callbacks)
        manager.trigger = functools.partial(self._trigger, manager.trigger)

        def watch_datasets(arguments: dict[str, Any]) -> None:
            name = "build_train_valid_test_datasets_provider"
            if arguments[name]:
                arguments[name] = guard.watching(arguments[name], self.command.active)

        self._change_arguments("training:build_train_valid_test_data_iterators", watch_datasets)
        if self.command.given("rampup_batch_size"):  # Upstream would save and exit at each rise.
            go_on = {"suppress_microbatch_rampup_handling": True}
            self._change_arguments("training:train", lambda arguments: arguments.update(go_on))
        if self.args.device == "cpu":
            self._show_the_cpu_as_a_gpu()
        self.stack.enter_context(scripts.on_finish(self.stack.close).applied())
        return manager

    def _trigger(self, trigger: Callable[..., None], *event: Any, **options: Any) -> None:
        """A script has nothing around its `pretrain()` that would report a run's end."""
        try:
            trigger(*event, **options)
        except RunStopped:
            with reporting_mistakes(), self.stack:
                raise

    def _show_the_cpu_as_a_gpu(self) -> None:
        from megatron_ext.compat import cpu

        functions = [
            getattr(self.call[name], "func", self.call[name]) for name in _SCRIPTS_FUNCTIONS
        ]
        self.stack.enter_context(
            cpu.viewed_from([getattr(each, "__globals__", {}) for each in functions])
        )

    def connect(self, arguments: dict[str, Any]) -> None:
        """Edits those with which Megatron builds its process groups."""
        arguments["store"] = arguments["store"] or self.job.rendezvous.store
        model = self.config.model
        has_own_tables = isinstance(model, GPTConfig) and model.mtp.own_tables
        if has_own_tables or (self.args.mtp_num_layers and not arguments["get_embedding_ranks"]):
            arguments["get_embedding_ranks"] = functools.partial(embedding_ranks, self.config)
