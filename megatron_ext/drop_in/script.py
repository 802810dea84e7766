"""A script from its parsing until it starts Megatron."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.global_vars import get_args, get_run_config

from megatron_ext import registry
from megatron_ext.arguments.command import Command
from megatron_ext.arguments.run_options import (
    EXTRA_CHOICES,
    LaunchOptions,
    ScriptOptions,
    TokenizerOptions,
    mtp_has_own_tables,
)
from megatron_ext.arguments.settings import CALLER
from megatron_ext.compat import scripts
from megatron_ext.compat.patch import Situation, applied
from megatron_ext.compat.patches import patched
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.drop_in import PATCHES
from megatron_ext.drop_in.run import WAY_OUT, ScriptRun
from megatron_ext.errors import Omission, UsageError, collecting, print_notices, reporting_mistakes
from megatron_ext.job import validation
from megatron_ext.job.epochs import length_from_epochs
from megatron_ext.job.vocabulary import settle_vocabulary
from megatron_ext.launch.machine import Machine
from megatron_ext.launch.rendezvous import meet
from megatron_ext.rules.hardware import with_connections
from megatron_ext.rules.upstream import UPSTREAM_CHOICES


class Script:
    def __init__(self, command: Command) -> None:
        command.has_callers_step = True
        self.command = command
        self.args = command.args
        self.machine = Machine.detect()
        self.run: ScriptRun | None = None
        self.held_back: list[str] = []
        """Problems that matter only if the script goes on to train. It may just want the flags."""

    def await_validation(self) -> None:
        """For a script that hands the arguments to upstream's `validate_args`."""
        parsed = dict(vars(self.args))

        def adapt(args: Namespace) -> None:
            if args is self.args:
                self._adapt(parsed)

        PATCHES.enter_context(scripts.on_validation(adapt).applied())

    def _adapt(self, parsed: dict[str, Any]) -> None:
        command = self.command
        given = dict(vars(self.args))
        # What the script has set since counts as chosen, and so is not adapted away.
        for dest in command.actions.keys() & parsed.keys() & given.keys():
            if given[dest] is not parsed[dest]:
                command.override(dest, given[dest], CALLER)
        command.notices.clear()
        with collecting(command.problems):
            validation.adapt(command, self.machine, None, self._length_from_epochs)
        # Upstream may yet be given defaults for what is missing, and says so if not.
        problems = [each for each in command.problems if not isinstance(each, Omission)]
        command.problems.clear()
        if problems:
            self.held_back += problems
            vars(self.args).update(given)
            command.notices[:] = [f"this command cannot train here: {each}" for each in problems]
        self._stand_by()
        PATCHES.enter_context(with_connections(command, self.machine))

    def validate(self, defaults: Mapping[str, Any] | None) -> None:
        validation.validate(self.command, self.machine, defaults, self._length_from_epochs)
        if self.command.problems:
            raise UsageError(*self.command.problems)
        self._stand_by()
        validation.register(self.args)

    def _length_from_epochs(self, command: Command) -> Iterator[str]:
        # Only that flag says that the script's data is of our kind.
        command.reads_data = bool(self.args.train_epochs)
        self.held_back += length_from_epochs(command)
        return iter(())

    def _stand_by(self) -> None:
        """From now on, Megatron can build what the flags ask for, on this machine."""
        args = self.args
        if args.rank == 0:
            print_notices(self.command.notices)
        self.command.notices.clear()
        if args.world_size > 1:
            self._export_ranks()
        lacks_triton = self.machine.lacks_triton(args.device)
        PATCHES.enter_context(patched(Situation(args, lacks_triton=lacks_triton)))
        our_tokenizers = [*EXTRA_CHOICES["tokenizer_type"][0], *registry.TOKENIZERS]
        patches = [
            scripts.with_choices(UPSTREAM_CHOICES),
            *scripts.with_tokenizers(our_tokenizers, _tokenizer),
            scripts.on_pretrain(self._start),
            scripts.with_arguments("initialize:_initialize_distributed", self._connect),
        ]
        PATCHES.enter_context(applied(patches))

    def _export_ranks(self) -> None:
        """Megatron reads them from the environment until its process group exists."""
        for name, value in (("RANK", self.args.rank), ("WORLD_SIZE", self.args.world_size)):
            PATCHES.callback(_take_back, name, str(value), os.environ.get(name))
            os.environ[name] = str(value)

    def _start(self, call: dict[str, Any]) -> Any:
        """`call` has the arguments of upstream's `pretrain()`. Returns its callbacks."""
        has_tokenizer = call["build_tokenizer"] and self.args.tokenizer_type
        if get_args() is not self.args or not has_tokenizer:
            return call["callbacks"]
        with reporting_mistakes():
            if self.held_back:
                raise UsageError(*self.held_back)
            self._export_ranks()
            self.run = ScriptRun(
                self.command, self.machine, call, PATCHES.enter_context(ExitStack())
            )
            return self.run.callbacks()

    def _connect(self, arguments: dict[str, Any]) -> None:
        if get_args() is not self.args:
            return
        if self.run:
            self.run.connect(arguments)
            return
        # The script starts Megatron for a loop of its own, or brings its own tokenizer.
        args = self.args
        with reporting_mistakes():
            if self.held_back:
                raise UsageError(*self.held_back)
            if args.extra_vocab_size and args.tokenizer_type:
                tokens = _tokenizer(args).vocab_size
                settle_vocabulary(self.command, get_run_config(), tokens, None)
            timeout = timedelta(minutes=args.distributed_timeout_minutes)
            store = (
                arguments["store"] or meet(args.rank, args.world_size, args.dist_url, timeout).store
            )
            arguments["store"] = store
        if args.rank == 0 and (flags := ", ".join(self._needing_a_run())):
            print_notices([f"WARNING: {flags}: no effect in a loop of the script's own. {WAY_OUT}"])

    def _needing_a_run(self) -> Iterator[str]:
        command = self.command
        dests = [*command.facts, *(feature.switch for feature in command.active)]
        taken = {*LaunchOptions.facts(), *ScriptOptions.facts(), *TokenizerOptions.facts()}
        if not mtp_has_own_tables(self.args):
            taken |= {"num_nextn_predict_layers", "share_mtp_embedding_and_output_weight"}
        taken |= {"mtp_loss_scale", "train_epochs", "compile"}
        for dest in dict.fromkeys(dests):
            if dest not in taken and command.changed(dest):
                yield command.spell(dest)
        if command.given("fp8") and not self.args.fp8:  # It is ours to do, not TE's.
            yield command.flag("fp8")


def _take_back(name: str, ours: str, before: str | None) -> None:
    if os.environ.get(name) != ours:  # The script has set it since.
        return
    del os.environ[name]
    if before is not None:
        os.environ[name] = before


def _tokenizer(values: Any) -> Any:
    """`values` are arguments or a `TokenizerConfig`."""
    config = tokenizer_config_from_args(values) if isinstance(values, Namespace) else values
    with reporting_mistakes():
        return build_tokenizer(config, getattr(values, "eod_token", None))
