"""A teacher's folder of tar files: which samples they cover, and the digests in their headers."""

import bisect
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron.training.distillation import utils

from megatron_ext.errors import UsageError
from megatron_ext.files.versions import require_known_version

_KEY = "megatron_ext"
_VERSION = 1
_END_OF_A_TAR = bytes(2 * tarfile.BLOCKSIZE)

Digests = dict[int, int]
"""By a sample's number in the run."""


def with_digests(header: dict[str, Any], digests: Digests) -> dict[str, Any]:
    """They go into upstream's header, so that no crash or copy parts them from their outputs."""
    return header | {_KEY: {"version": _VERSION, "digests": digests}}


class Shard(NamedTuple):
    start: int
    end: int
    path: Path


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests: dict[int, tuple[Shard, Digests]] = {}
        """Of the shard that was read last, for each of the teacher's data-parallel ranks."""
        self._look()

    def _look(self) -> None:
        self.paths = sorted(self.folder.glob("*.tar"))
        self.header = _header(self.paths[0]) if self.paths else {}
        self.by_rank: dict[int, list[Shard]] = {}
        """In order. It is empty for upstream's first format, whose names have no samples."""
        for path in self.paths:
            if name := utils.V2_BATCHED_TAR_RE.match(path.name):
                shard = Shard(int(name["start"]), int(name["end"]), path)
                self.by_rank.setdefault(int(name["dp"]), []).append(shard)
        for shards in self.by_rank.values():
            shards.sort()
        self.reach = min((shards[-1].end for shards in self.by_rank.values()), default=0)
        """The samples up to which all of the teacher's ranks have written."""

    def unfit_batches(self, micro_batch_size: int, global_batch_size: int) -> Iterator[str]:
        if not self.by_rank:
            return
        saver = self.header["saver"]
        sizes = [
            ("--micro-batch-size", micro_batch_size, saver["mbs_save"]),
            ("--global-batch-size", global_batch_size, saver["gbs_save"]),
        ]
        for flag, ours, theirs in sizes:
            if ours % theirs and theirs % ours:
                yield f"{flag} {ours} must divide the teacher's {theirs}, or be a multiple of it."

    def unreadable(self, wanted: range) -> Iterator[str]:
        """The first reason why a student would not get through these samples."""
        if not (self.by_rank and wanted):
            return
        for rank in range(self.header["saver"]["dp_size_save"]):
            if problem := self._unreadable_on(rank, wanted):
                yield problem
                return

    def _unreadable_on(self, rank: int, wanted: range) -> str | None:
        shards = self.by_rank.get(rank, [])
        shards = [each for each in shards if each.end > wanted.start and each.start < wanted.stop]
        reach = wanted.start
        for number, shard in enumerate(shards):
            if shard.start > reach:
                return self._gap(rank, reach, shard.start)
            if shard.start < reach and number > 0:
                return f"{shards[number - 1].path} and {shard.path} overlap. Delete one of them."
            if _is_cut(shard.path):
                return f"{shard.path} is cut short. Delete it. {self._way_to_redo(shard.start)}"
            if rank == 0 and (gap := _inner_gap(shard)):  # A step that is skipped is so on all.
                return self._gap(rank, *gap)
            reach = shard.end
        if reach >= wanted.stop:
            return None
        return (
            f"{self.folder} covers only {reach:,} of {wanted.stop:,} samples. "
            f"{self._way_to_redo(reach)}"
        )

    def _gap(self, rank: int, start: int, end: int) -> str:
        return (
            f"{self.folder} lacks the outputs of data-parallel rank {rank} for samples {start:,} "
            f"to {end:,}. {self._way_to_redo(start)}"
        )

    def _way_to_redo(self, sample: int) -> str:
        step = sample // self.header["saver"]["gbs_save"]
        return f"Run the frozen teacher again, with --override-ckpt-iteration {step}."

    def digest(self, sample: int) -> int | None:
        """`None` if there is none, as from Megatron's own teachers and our earlier ones."""
        if 0 < self.reach <= sample:  # The teacher may have gone on since.
            self._look()
        if 0 < self.reach <= sample:
            raise UsageError(
                f"the student has overtaken its teacher: {self.folder} covers only "
                f"{self.reach:,} samples. Start it again once the teacher is further on."
            )
        if not self.by_rank:
            return None
        saver = self.header["saver"]
        rank = sample // saver["mbs_save"] % saver["dp_size_save"]
        shards = self.by_rank.get(rank, [])
        place = bisect.bisect(shards, sample, key=lambda shard: shard.start)
        if place == 0:
            return None
        shard = shards[place - 1]
        if rank not in self._digests or self._digests[rank][0] != shard:
            self._digests[rank] = shard, _stored_digests(shard.path)
        return self._digests[rank][1].get(sample)


def _header(path: Path) -> dict[str, Any]:
    try:
        header = utils.peek_logprobs_metadata(str(path))
    except (OSError, ValueError, tarfile.TarError) as error:
        raise UsageError(f"cannot read {path}: {error}. Delete it, and try again.") from error
    if not header:
        raise UsageError(f"{path} is no output of a teacher. Move it elsewhere.")
    return header


def _stored_digests(path: Path) -> Digests:
    ours = _header(path).get(_KEY, {})
    require_known_version(ours.get("version", 1), _VERSION, path)
    return {int(sample): digest for sample, digest in ours.get("digests", {}).items()}


def _is_cut(path: Path) -> bool:
    size = path.stat().st_size
    if size == 0 or size % tarfile.RECORDSIZE:
        return True
    with path.open("rb") as file:
        file.seek(-len(_END_OF_A_TAR), os.SEEK_END)
        return file.read() != _END_OF_A_TAR


def _inner_gap(shard: Shard) -> tuple[int, int] | None:
    """The first samples that its name promises and its members lack."""
    try:
        with tarfile.open(shard.path) as archive:
            names = archive.getnames()
    except tarfile.TarError:
        return shard.start, shard.end
    reach = shard.start
    for name in filter(None, map(utils.V2_LOGPROBS_TAR_MEMBER_RE.match, names)):
        if int(name["start"]) > reach:
            return reach, int(name["start"])
        reach = int(name["end"])
    return (reach, shard.end) if reach < shard.end else None
