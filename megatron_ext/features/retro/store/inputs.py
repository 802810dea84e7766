"""A build's corpora and tokenizer, gathered into the project's folder."""

import os
import shutil
from pathlib import Path

from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.utils import get_blend_from_list
from megatron.training.config import TokenizerConfig

from megatron_ext.data import blends, checks
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.features.retro.project import SPLITS, TOKENIZER_FILES, Project
from megatron_ext.features.retro.store.options import ProjectOptions
from megatron_ext.preprocess import inspection


class Inputs:
    """Checked when it is made. Nothing is written before `gather`."""

    def __init__(self, options: ProjectOptions, notices: list[str]) -> None:
        assert options.retro_project_dir and options.data_path
        self.options, self.folder = options, Path(options.retro_project_dir).absolute()
        prefixes, weights = blends.tidy(get_blend_from_list(options.data_path), notices)
        self.corpora = self._by_name(prefixes)
        self.weights = weights or [float(corpus.tokens) for corpus in self.corpora.values()]
        self.tokenizer_type, self.tokenizer_files, self.tokenizer = self._tokenizer()
        problems = [] if self.tokenizer.eod is not None else ["missing --eod-token."]
        for corpus in self.corpora.values():
            problems += checks.stray_ids(corpus, self.tokenizer.vocab_size, len(self.corpora))
            if checks.has_other_tokenizer(corpus, self.tokenizer):
                problems.append(f"{corpus.prefix} was made with another tokenizer.")
        self.spans = convert_split_vector_to_split_matrix(parse_and_normalize_split(options.split))
        for split, span in zip(blends.SPLITS, self.spans, strict=True):
            problems += [
                f"--split {options.split} leaves {corpus.prefix} no {split} data."
                for corpus in self.corpora.values()
                if (span or split == "training") and not _tokens_in(corpus, span)
            ]
        if problems:
            raise UsageError(*problems)

    def _by_name(self, prefixes: list[str]) -> dict[str, Corpus]:
        """By their prefixes under data/, where older scripts have put them already."""
        corpora: dict[str, Corpus] = {}
        for prefix in prefixes:
            inside = self.folder / "data" / prefix
            is_inside = not os.path.isabs(prefix) and os.path.exists(f"{inside}.idx")
            is_inside &= not os.path.exists(f"{prefix}.idx") and ".." not in Path(prefix).parts
            name = prefix if is_inside else Path(prefix).name
            while name in corpora:
                name += "_"
            corpus = Corpus(str(inside) if is_inside else prefix)
            if any(corpus.bin.samefile(other.bin) for other in corpora.values()):
                raise UsageError(
                    f"--data-path has {prefix} twice, so a sample would retrieve its own text. "
                    "Give it once, with a larger weight."
                )
            corpora[name] = corpus
        return corpora

    def _tokenizer(self) -> tuple[str, dict[str, str], Tokenizer]:
        options, made = self.options, next(iter(self.corpora.values())).metadata
        if options.tokenizer_type:
            kind, size, eod = options.tokenizer_type, options.vocab_size, options.eod_token
            given = {dest: path for dest in TOKENIZER_FILES if (path := getattr(options, dest))}
            files = {
                dest: str(self.folder / path) if (self.folder / path).exists() else path
                for dest, path in given.items()
            }
        elif stray := [dest for dest in (*TOKENIZER_FILES, "vocab_size") if getattr(options, dest)]:
            raise UsageError(f"--{stray[0].replace('_', '-')} needs --tokenizer-type.")
        elif made:
            inspection.recorded_tokenizer(made)  # A record must name files that are at hand.
            kind, size, files = made.tokenizer_type, made.vocab_size, made.tokenizer_files
            eod = options.eod_token or (None if made.eod is None else str(made.eod))
        else:
            raise UsageError("missing --tokenizer-type: the corpus does not record its tokenizer.")
        config = TokenizerConfig(tokenizer_type=kind, vocab_size=size, **files)
        return kind, files, build_tokenizer(config, eod)

    def _place(self, dest: str) -> str:
        """A tokenizer's file as config.json names it: from the project's folder, or on the hub."""
        path = Path(self.tokenizer_files[dest]).absolute()
        if not path.exists():
            return self.tokenizer_files[dest]
        if path.is_relative_to(self.folder):
            return str(path.relative_to(self.folder))
        return f"tokenizer/{path.name}"

    def project(self) -> Project:
        options = self.options
        one_pass = sum(_tokens_in(corpus, self.spans[0]) for corpus in self.corpora.values())
        pairs = zip(self.weights, self.corpora, strict=True)
        copied = "chunk_length seed seq_length split global_batch_size eval_interval eval_iters"
        return Project(
            self.folder,
            block_size=options.retro_block_size,
            neighbor_dirs=dict.fromkeys(SPLITS),
            data_path=[str(word) for pair in pairs for word in pair],
            train_samples=options.train_samples or max(1, one_pass // options.seq_length),
            tokenizer_type=self.tokenizer_type,
            data_cache_path=options.data_cache_path and os.path.abspath(options.data_cache_path),
            **{dest: self._place(dest) for dest in self.tokenizer_files},  # type: ignore[arg-type]
            **{name: getattr(options, name) for name in copied.split()},
        )

    def gather(self) -> None:
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        for name, corpus in self.corpora.items():
            for suffix in (".bin", ".idx", ".meta.json"):
                source, link = Path(corpus.prefix + suffix), self.folder / "data" / (name + suffix)
                if not source.exists() or (link.exists() and link.samefile(source)):
                    continue
                if link.exists() and not link.is_symlink():
                    raise UsageError(f"{link} is another file than {source}.")
                link.unlink(missing_ok=True)
                link.symlink_to(source.resolve())
        for dest, name in self.tokenizer_files.items():
            source, copy = Path(name), self.folder / self._place(dest)
            if source.exists() and not (copy.exists() and copy.samefile(source)):
                copy.parent.mkdir(exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, copy, ignore=_all_but_small_files, dirs_exist_ok=True)
                else:
                    shutil.copyfile(source, copy)


def _all_but_small_files(folder: str, names: list[str]) -> list[str]:
    """A tokenizer's folder often holds a model too."""
    kept = (".json", ".txt", ".model", ".jinja", ".tiktoken")
    return [n for n in names if not (n.endswith(kept) and Path(folder, n).is_file())]


def _tokens_in(corpus: Corpus, span: tuple[float, float] | None) -> int:
    start, end = corpus.token_range(span or (0, 0))
    return end - start
