"""Retro (arXiv 2112.04426): pretraining in which each chunk attends to retrieved neighbours.

`store/` builds a project's database, index and neighbours. This module is Retro's part in a run.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from megatron_ext.arguments.options import flag_of
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.loading import Load
from megatron_ext.errors import UsageError
from megatron_ext.feature import BatchField, Feature, ModelHook
from megatron_ext.features.retro import rules
from megatron_ext.features.retro.builder import RetroModelConfig, retro_config
from megatron_ext.features.retro.config import default_retro_layers
from megatron_ext.features.retro.datasets import (
    neighbors_shape,
    project_datasets,
    with_mock_neighbors,
)
from megatron_ext.features.retro.model import is_retro_weight
from megatron_ext.features.retro.options import RetroOptions
from megatron_ext.features.retro.project import TOKENIZER_FILES, read_project
from megatron_ext.features.retro.project_flags import DEFAULT_CHUNK_LENGTH, apply_project
from megatron_ext.features.retro.store.neighbors import project_problems
from megatron_ext.job.inputs import Inputs
from megatron_ext.launch.machine import Machine
from megatron_ext.models.builder import GPTConfig
from megatron_ext.toolkit.freezing import freeze_all_but
from megatron_ext.training.pretraining import Pretraining
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export
    from megatron_ext.inference.model import LanguageModel
    from megatron_ext.preflight.toy import Toy

_TOY_CHUNK_LENGTH = 8


class Retro(Pretraining):
    name = "Retro"
    options = RetroOptions
    switch = "retro_add_retriever"
    has_own_activations = True

    def is_on(self) -> bool:
        """Without the retriever, a GPT is trained on a project's samples."""
        options = RetroOptions.from_args(self.args)
        takes_samples = options.retro_project_dir or options.retro_cyclic_train_iters
        return bool(options.retro_add_retriever or takes_samples or options.show_neighbors)

    @property
    def reads_project(self) -> bool:
        return bool(self.args.retro_project_dir) and not self.args.mock_data

    def needs_data_path(self) -> bool:
        return not self.args.retro_project_dir

    def adapt(self) -> None:
        apply_project(self.command)

    def fit(self, machine: Machine) -> None:
        rules.follow_nvte_variables(self.command)

    def problems(self) -> Iterator[str]:
        return rules.retro_problems(self.command)

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        loaded = inputs.checkpoint
        if loaded and self._starts_from_a_gpt(loaded) and not args.retro_final_norm:
            yield f"--retro-no-final-norm would drop the final norm of {loaded.folder}."
        if loaded and self._starts_from_a_gpt(loaded) and loaded.is_resumed:
            yield f"{loaded.folder} holds a GPT. To fit Retro to it, pass --finetune."
        if inputs.corpora and self.reads_project:
            neighbors = args.retro_num_neighbors if args.retro_add_retriever else None
            project = read_project(args.retro_project_dir)
            yield from project_problems(project, neighbors, args.retro_verify_neighbor_count)

    def model_config(self, config: GPTConfig) -> GPTConfig:
        if not self.args.retro_add_retriever:
            return config
        transformer = retro_config(config.transformer, self.args)
        return RetroModelConfig.extending(config, transformer=transformer)

    def model_hooks(self) -> list[ModelHook]:
        if self.args.retro_add_retriever and self.args.retro_freeze_base:
            return [lambda model: freeze_all_but(model, is_retro_weight)]
        return []

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        if self.reads_project:
            return project_datasets(run.config, RetroOptions.from_args(self.args), counts)
        samples = super().datasets(run, counts, vp_stage)
        return (
            with_mock_neighbors(run.config, samples) if self.args.retro_add_retriever else samples
        )

    def batch_fields(self, run: Run) -> dict[str, BatchField]:
        if not self.args.retro_add_retriever:
            return {}
        return {"neighbor_tokens": BatchField(torch.int64, neighbors_shape(run.config))}

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        values = super().describe(args)
        if args is None or not values:
            return {}
        if "retro_layers" not in values:  # megatron-core 0.15 built these, whatever it was told.
            values |= {"retro_encoder_layers": 2, "retro_attention_gate": 1.0}
            values |= {"retro_encoder_rotary": False, "retro_final_norm": False}
        layers = values.get("retro_layers") or default_retro_layers(args.num_layers)
        return values | {"retro_layers": sorted(set(layers))}

    def _starts_from_a_gpt(self, loaded: Checkpoint) -> bool:
        return self.args.retro_add_retriever and not self.describe(loaded.args)

    def before_load(self, load: Load) -> None:
        if self._starts_from_a_gpt(load.checkpoint):
            (model,) = load.models
            model.mute_retrieval()
            model.keyed_like_gpt = True
            load.options["strict"] = False
            load.may_lack.append(is_retro_weight)

    def after_load(self, load: Load) -> None:
        if self._starts_from_a_gpt(load.checkpoint):
            load.models[0].keyed_like_gpt = False

    def for_inference(self, model: LanguageModel) -> None:
        from megatron_ext.features.retro.retriever import attach_retriever

        if not self.args.retro_add_retriever:
            dest = "show_neighbors" if self.command.given("show_neighbors") else "retro_project_dir"
            raise UsageError(f"{flag_of(dest)} is for Retro, and this model is a GPT.")
        attach_retriever(model, RetroOptions.from_args(self.args))

    def for_export(self, export: Export) -> None:
        if export.model.retro_add_retriever:
            raise UsageError(f"{export.step} holds a Retro model, which transformers cannot run.")

    def shrink(self, toy: Toy) -> None:
        args = self.args
        if args.retro_freeze_base:
            toy.start_from_a_base()
        if args.retro_project_dir and not toy.skips_files:  # The toy has no project to ask.
            dests = ("tokenizer_type", "vocab_size", *TOKENIZER_FILES)
            toy.changes |= {dest: getattr(args, dest) for dest in dests}
        if args.retro_add_retriever:
            toy.changes["retro_chunk_length"] = _TOY_CHUNK_LENGTH
            if toy.changes["data_path"]:
                toy.untried.append("the Retro project's samples and neighbours")
            toy.changes |= {"data_path": None, "mock_data": True}


class ChunkLength(Feature):
    """A script can read the chunk length from its arguments, whether or not Retro is on."""

    name = "Retro's chunk length"

    def is_on(self) -> bool:
        return self.command.has_callers_step

    def adapt(self) -> None:
        self.args.retro_chunk_length = self.args.retro_chunk_length or DEFAULT_CHUNK_LENGTH
