"""The files that a command names: tokenizer, data and checkpoint, held against each other."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.training import calculate_train_valid_test_num_samples
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.checkpoint import Checkpoint, find_checkpoint
from megatron_ext.checkpoints.comparison import mismatches
from megatron_ext.data import blends, checks
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.flags import missing_tokenizer_flags
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import collecting
from megatron_ext.files.atomic import unwritable
from megatron_ext.job.following import follow_checkpoint
from megatron_ext.job.outputs import check_outputs
from megatron_ext.job.vocabulary import settle_vocabulary
from megatron_ext.rules.upstream import Configs, as_usage_error


@dataclass
class Inputs:
    configs: Configs
    tokenizer: Tokenizer
    checkpoint: Checkpoint | None
    """The one that will be loaded."""
    corpora: dict[str, Corpus]
    """By prefix. One process on each node opens them, since nodes can differ."""
    shares: list[blends.Share] = field(default_factory=list)


def open_inputs(command: Command, configs: Configs | None) -> Inputs | None:
    """Complete the config from the files, and add what is wrong with them to the problems.

    Without configs the flags have problems already, and the files are only looked for.
    """
    args = command.args
    problems = command.problems
    config = configs.config if configs else None
    tokenizer = None
    wanted = config.tokenizer if config else tokenizer_config_from_args(args)
    if wanted.tokenizer_type and (config or not any(missing_tokenizer_flags(wanted))):
        with collecting(problems):
            tokenizer = build_tokenizer(wanted, args.eod_token)
    # Upstream opens the JSONL or Parquet of a variable-length dataset itself.
    is_indexed = command.reads_data and command.task.reads_corpora and not args.use_varlen_dataset
    corpora = _open_corpora(command, config) if is_indexed else None
    problems += check_outputs(command)
    if configs is None:
        return None
    if is_indexed and args.train_epochs:
        with collecting(problems):
            blends.weigh_by_size(configs.config.data.dataset)

    checkpoint = None
    with collecting(problems):
        if checkpoint := find_checkpoint(command, configs.config):
            problems += mismatches(command, checkpoint)
            follow_checkpoint(command, configs.config, checkpoint)
    if tokenizer is None:
        return None

    inputs = Inputs(configs, tokenizer, checkpoint, corpora or {})
    for feature in command.active:
        with collecting(problems):
            problems += feature.open_files(inputs)
    stored_rows = checkpoint.vocabulary_rows if checkpoint else None
    with collecting(problems):
        vocabulary = settle_vocabulary(command, configs.config, tokenizer.vocab_size, stored_rows)
        if inputs.corpora:
            inputs.shares = _check_corpora(command, inputs, vocabulary)
    return inputs


def given_blends(command: Command) -> tuple[Any, Any]:
    """The blend of --data-path, and those of the three splits' own flags."""
    with as_usage_error(command):
        return get_blend_and_blend_per_split(command.args)


def _open_corpora(
    command: Command, config: PretrainConfigContainer | None
) -> dict[str, Corpus] | None:
    """`None` unless all could be opened."""
    problems = command.problems
    before = len(problems)
    given: list[blends.Blend | None] = []
    # Upstream's validation has already reported a list of paths that cannot be read.
    with collecting([]):
        whole, per_split = given_blends(command)
        given = [whole, *(per_split or [])]
    tidied: list[blends.Blend | None] = []
    with collecting(problems):
        tidied = [blend and blends.tidy(blend, command.notices) for blend in given]
    if config is not None and tidied:
        config.data.dataset.blend = tidied[0]
        config.data.dataset.blend_per_split = tidied[1:] or None

    prefixes = dict.fromkeys(prefix for blend in tidied if blend for prefix in blend[0])
    corpora = {}
    # Opening thousands of corpora on every rank is what fast cache loading is there to avoid.
    if command.args.local_rank == 0 and not command.args.dataloader_fast_cache_load:
        for prefix in prefixes:
            with collecting(problems):
                if "://" not in prefix:
                    corpora[prefix] = Corpus(prefix)
    return corpora if len(corpora) == len(prefixes) and len(problems) == before else None


def _check_corpora(command: Command, inputs: Inputs, vocabulary: int) -> list[blends.Share]:
    args = command.args
    problems = command.problems
    dataset = inputs.configs.config.data.dataset
    corpora = inputs.corpora
    tokenizer = inputs.tokenizer
    for corpus in corpora.values():
        with collecting(problems):
            wrong: list[str] = []
            if not args.allow_tokenizer_mismatch:
                wrong += checks.other_tokenizer(corpus, tokenizer)
            problems += wrong or checks.stray_ids(corpus, vocabulary, len(corpora))
            command.notices += checks.missing_document_ends(corpus, tokenizer, dataset)
    problems += _unwritable_cache(dataset)

    final = inputs.configs.final
    dataset.full_validation = final.validation.full_validation  # Upstream sets these too late.
    dataset.multiple_validation_sets = final.validation.multiple_validation_sets
    samples = calculate_train_valid_test_num_samples(
        final.train, final.validation, phase_transition_iterations=None, iteration=0
    )
    shares = list(blends.shares(dataset, corpora, samples))
    problems += checks.weights_without_a_length(dataset, samples)
    problems += checks.unfillable_splits(dataset, corpora, shares)
    if not args.skip_train and not any(share.split == "training" for share in shares):
        problems.append("there is no training data. Check --split, or give --train-data-path.")
    if args.skip_train and not any(share.split == "validation" for share in shares):
        problems.append(
            "--skip-train has no validation data. Check --split, or give --valid-data-path."
        )
    return shares


def _unwritable_cache(dataset: GPTDatasetConfig) -> Iterator[str]:
    # A cache that exists may hold all that is needed, and then does not have to be written.
    for folder in [dataset.path_to_cache] if dataset.path_to_cache else blends.prefixes_of(dataset):
        if not os.path.isdir(folder) and (reason := unwritable(folder)):
            yield f"the data's index cache: {reason}. Choose a folder with --data-cache-path."
