"""`--data-path` with files that are not tokenized yet. They are preprocessed once, into a cache."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.data.corpus import without_suffix
from megatron_ext.data.tokenizers.registry import build_tokenizer, tokenizer_files
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.feature import Feature
from megatron_ext.files.cache import cache_root, made_once
from megatron_ext.files.new_folder import building

_DESTS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")


class RawText(Feature):
    name = "raw text"
    switch = "data_path"

    def is_on(self) -> bool:
        command = self.command
        reads = command.opens_files and command.reads_data and command.task.reads_corpora
        return reads and not self.args.use_varlen_dataset  # Upstream reads that one's JSONL.

    def adapt(self) -> None:
        for dest in _DESTS:
            if words := getattr(self.args, dest):
                setattr(self.args, dest, [self._as_prefix(word) for word in words])

    def _as_prefix(self, word: str) -> str:
        # A blend can have thousands of corpora, and fast loading must not touch them.
        if self.args.dataloader_fast_cache_load or os.path.exists(f"{without_suffix(word)}.idx"):
            return word
        from megatron_ext.preprocess.sources import names_raw_data

        return self._preprocessed(word) if names_raw_data(word) else word

    def _preprocessed(self, pattern: str) -> str:
        from megatron_ext.preprocess.job import PreprocessJob, preprocess
        from megatron_ext.preprocess.options import InputOptions, PreprocessOptions
        from megatron_ext.preprocess.sources import find_inputs

        args = self.args
        config = tokenizer_config_from_args(args)
        tokenizer = build_tokenizer(config, args.eod_token)
        options = PreprocessOptions("corpus", append_eod=tokenizer.eod is not None)
        files = find_inputs([pattern], "--data-path")
        job = PreprocessJob(files, InputOptions([]), options, tokenizer, tokenizer_files(config))

        def make(folder: Path) -> None:
            print_notices([f"tokenizing {pattern} into {folder}, once."])
            with building(folder) as draft:
                placed = replace(options, output_prefix=str(draft / "corpus"))
                try:
                    preprocess(replace(job, options=placed), lambda *_: None)
                except UsageError as error:
                    hint = "Those flags are megatron-ext preprocess's. Conversations need --sft."
                    raise UsageError(*error.problems, hint) from error

        folder = made_once(cache_root(args.data_cache_path) / "corpora" / job.identity()[:20], make)
        self.command.notices.append(
            f'{pattern}: each line of plain text, or each record\'s "text", is one document.'
        )
        return str(folder / job.prefixes[0])
