"""The files that a command names: tokenizer, data and checkpoint, held against each other."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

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
from megatron_ext.data.tokenizers.flags import tokenizer_inputs
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import collecting
from megatron_ext.features.retro.project import read_project
from megatron_ext.features.retro.store.neighbors import project_problems
from megatron_ext.files.atomic import unwritable
from megatron_ext.job.following import follow_checkpoint
from megatron_ext.job.outputs import check_outputs
from megatron_ext.job.vocabulary import settle_vocabulary
from megatron_ext.rules.upstream import blaming_the_flags
from megatron_ext.training.tuning import open_tuning_files


@dataclass
class Files:
    tokenizer: Tokenizer | None = None
    checkpoint: Checkpoint | None = None
    """The one that will be loaded."""
    shares: list[blends.Share] = field(default_factory=list)


def open_files(
    command: Command, config: PretrainConfigContainer | None, own_datasets: bool = False
) -> Files:
    """Complete `config` from the files, and add what is wrong with them to the command's problems.

    Without a config the flags have problems already, and the files are only looked for.
    """
    args, problems, files = command.args, command.problems, Files()
    if args.tokenizer_type and tokenizer_inputs(args):
        with collecting(problems):
            files.tokenizer = build_tokenizer(tokenizer_config_from_args(args), args.eod_token)
    # These read JSONL or Parquet, which upstream opens itself.
    indexed = not (own_datasets or args.sft or args.use_varlen_dataset)
    corpora = _open_corpora(command, config) if indexed else None
    problems += check_outputs(command)
    if config and indexed and args.train_epochs:
        with collecting(problems):
            blends.weigh_by_size(config.data.dataset)
    if corpora and args.retro_project_dir and not args.mock_data:
        with collecting(problems):
            neighbors = args.retro_num_neighbors if args.retro_add_retriever else None
            project = read_project(args.retro_project_dir)
            problems += project_problems(project, neighbors, args.retro_verify_neighbor_count)
    if config is None:
        return files

    checkpoint = None
    with collecting(problems):
        if checkpoint := find_checkpoint(command, config):
            files.checkpoint = checkpoint
            problems += mismatches(command, config, checkpoint)
            follow_checkpoint(command, config, checkpoint)
    if files.tokenizer is None:
        return files
    open_tuning_files(command, config, checkpoint)
    stored_rows = checkpoint.vocabulary_rows if checkpoint else None
    with collecting(problems):
        vocabulary = settle_vocabulary(command, config, files.tokenizer.vocab_size, stored_rows)
        # One process on each node reads the data, since nodes can differ.
        if corpora and args.local_rank == 0:
            files.shares = _check_corpora(command, config, corpora, files.tokenizer, vocabulary)
    return files


def _open_corpora(
    command: Command, config: PretrainConfigContainer | None
) -> dict[str, Corpus] | None:
    """`None` unless all could be opened."""
    problems, before = command.problems, len(command.problems)
    given: list[blends.Blend | None] = []
    # Upstream's validation has already reported a list of paths that cannot be read.
    with collecting([]), blaming_the_flags(command):
        whole, per_split = get_blend_and_blend_per_split(command.args)
        given = [whole, *(per_split or [])]
    tidied: list[blends.Blend | None] = []
    with collecting(problems):
        tidied = [blend and blends.tidy(blend, command.notices) for blend in given]
    if config is not None and tidied:
        config.data.dataset.blend, config.data.dataset.blend_per_split = (
            tidied[0],
            tidied[1:] or None,
        )

    prefixes = dict.fromkeys(prefix for blend in tidied if blend for prefix in blend[0])
    corpora = {}
    # Opening thousands of corpora on every rank is what fast cache loading is there to avoid.
    if command.args.local_rank == 0 and not command.args.dataloader_fast_cache_load:
        for prefix in prefixes:
            with collecting(problems):
                if "://" not in prefix:
                    corpora[prefix] = Corpus(prefix)
    return corpora if len(corpora) == len(prefixes) and len(problems) == before else None


def _check_corpora(
    command: Command,
    config: PretrainConfigContainer,
    corpora: dict[str, Corpus],
    tokenizer: Tokenizer,
    vocabulary: int,
) -> list[blends.Share]:
    args, problems, dataset = command.args, command.problems, config.data.dataset
    for corpus in corpora.values():
        with collecting(problems):
            wrong = (
                []
                if args.allow_tokenizer_mismatch
                else [*checks.other_tokenizer(corpus, tokenizer)]
            )
            problems += wrong or checks.stray_ids(corpus, vocabulary, len(corpora))
            command.notices += checks.missing_document_ends(corpus, tokenizer, dataset)
    problems += _unwritable_cache(dataset)

    final = command.final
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
