"""A build's corpora and tokenizer, gathered into the project's folder.

Training is given only that folder, so the corpora are linked into it and the tokenizer is copied.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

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


class BuildInputs:
    """Checked when it is made. Nothing is written before `gather`."""

    def __init__(self, options: ProjectOptions, notices: list[str]) -> None:
        assert options.retro_project_dir and options.data_path
        self.options = options
        self.folder = Path(options.retro_project_dir).absolute()
        prefixes, weights = blends.tidy(get_blend_from_list(options.data_path), notices)
        self.corpora = self._by_name(prefixes)
        self.weights = weights or [float(corpus.tokens) for corpus in self.corpora.values()]
        self.tokenizer_type, self.tokenizer_files, self.tokenizer = self._tokenizer()
        self.spans = blends.split_spans(options.split)
        problems = list(self._problems())
        if problems:
            raise UsageError(*problems)

    def _problems(self) -> Iterator[str]:
        if self.tokenizer.eod is None:
            yield "missing --eod-token."
        for corpus in self.corpora.values():
            yield from checks.stray_ids(corpus, self.tokenizer.vocab_size, len(self.corpora))
            if checks.has_other_tokenizer(corpus, self.tokenizer):
                yield f"{corpus.prefix} was made with another tokenizer."
        for split, span in zip(blends.SPLITS, self.spans, strict=True):
            is_needed = span is not None or split == "training"
            for corpus in self.corpora.values():
                if is_needed and not corpus.tokens_in(span):
                    yield f"--split {self.options.split} leaves {corpus.prefix} no {split} data."

    def _by_name(self, prefixes: list[str]) -> dict[str, Corpus]:
        """The corpora by their prefixes under data/, where older scripts have put them already."""
        corpora: dict[str, Corpus] = {}
        for prefix in prefixes:
            inside = self.folder / "data" / prefix
            is_inside = (
                not os.path.isabs(prefix)
                and ".." not in Path(prefix).parts
                and not os.path.exists(f"{prefix}.idx")
                and os.path.exists(f"{inside}.idx")
            )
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
        """Its type, its files and itself: as the flags say, or as the first corpus records."""
        options = self.options
        recorded = next(iter(self.corpora.values())).metadata
        given = [dest for dest in (*TOKENIZER_FILES, "vocab_size") if getattr(options, dest)]
        eod = options.eod_token
        if options.tokenizer_type:
            kind = options.tokenizer_type
            size = options.vocab_size
            files = {
                dest: self._find(getattr(options, dest))
                for dest in TOKENIZER_FILES
                if dest in given
            }
        elif given:
            raise UsageError(f"--{given[0].replace('_', '-')} needs --tokenizer-type.")
        elif recorded:
            inspection.recorded_tokenizer(recorded)  # A record must name files that are at hand.
            kind = recorded.tokenizer_type
            size = recorded.vocab_size
            files = recorded.tokenizer_files
            if not eod:
                eod = None if recorded.eod is None else str(recorded.eod)
        else:
            raise UsageError("missing --tokenizer-type: the corpus does not record its tokenizer.")
        config = TokenizerConfig(tokenizer_type=kind, vocab_size=size, **files)
        return kind, files, build_tokenizer(config, eod)

    def _find(self, path: str) -> str:
        """Older scripts give a tokenizer's files from the project's folder."""
        inside = self.folder / path
        return str(inside) if inside.exists() else path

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
        one_pass = sum(corpus.tokens_in(self.spans[0]) for corpus in self.corpora.values())
        pairs = zip(self.weights, self.corpora, strict=True)
        return Project(
            self.folder,
            block_size=options.retro_block_size,
            neighbor_dirs=dict.fromkeys(SPLITS),
            data_path=[str(word) for pair in pairs for word in pair],
            train_samples=options.train_samples or max(1, one_pass // options.seq_length),
            tokenizer_type=self.tokenizer_type,
            data_cache_path=options.data_cache_path and os.path.abspath(options.data_cache_path),
            chunk_length=options.chunk_length,
            seed=options.seed,
            seq_length=options.seq_length,
            split=options.split,
            global_batch_size=options.global_batch_size,
            eval_interval=options.eval_interval,
            eval_iters=options.eval_iters,
            **{dest: self._place(dest) for dest in self.tokenizer_files},  # type: ignore[arg-type]
        )

    def gather(self) -> None:
        self._link_corpora()
        self._copy_tokenizer()

    def _link_corpora(self) -> None:
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        for name, corpus in self.corpora.items():
            for suffix in (".bin", ".idx", ".meta.json"):
                source = Path(corpus.prefix + suffix)
                link = self.folder / "data" / (name + suffix)
                if not source.exists() or (link.exists() and link.samefile(source)):
                    continue
                if link.exists() and not link.is_symlink():
                    raise UsageError(f"{link} is another file than {source}.")
                link.unlink(missing_ok=True)
                link.symlink_to(source.resolve())

    def _copy_tokenizer(self) -> None:
        for dest, name in self.tokenizer_files.items():
            source = Path(name)
            copy = self.folder / self._place(dest)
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
