"""One micro-batch, as the keyword arguments of `GPTModel.forward` on this rank."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state, utils
from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank
from megatron.training.config import PretrainConfigContainer
from megatron.training.training import update_seqlen_stats_from_cu_seqlens
from megatron.training.utils import is_first_or_last_pipeline_stage
from torch import Tensor

from megatron_ext.feature import BatchField

Batch = dict[str, Any]

_FIELDS = (
    "tokens labels loss_mask position_ids attention_mask cu_seqlens cu_seqlens_padded max_seqlen"
)


@dataclass(frozen=True)
class BatchReader:
    config: PretrainConfigContainer
    device: torch.device
    takes_document_ids: bool
    """Our attention is told about documents by their ids, Transformer Engine's by packing."""
    fields: Mapping[str, BatchField]
    """The task's own, which a batch has under their names."""
    host_group: Callable[[], Any] = field(default=lambda: None, kw_only=True)
    """Gives the tensor-parallel ranks' group over gloo, if they have one."""

    def reads_data(self, vp_stage: int | None) -> bool:
        """Whether this pipeline stage needs the batch at all."""
        model, data = self.config.model.transformer, self.config.data
        every_layer_needs_it = (
            data.has_cu_seqlens()
            or data.dataset.reset_attention_mask
            or model.sequence_packing_scheduler is not None
        )
        return bool(
            every_layer_needs_it
            or is_first_or_last_pipeline_stage(vp_stage)
            or self._has_mtp(vp_stage)
        )

    def micro_batch_size(self, training: bool) -> int:
        if training:
            return self.config.train.micro_batch_size
        return self.config.validation.eval_micro_batch_size

    def read(self, iterator: Iterator[Batch] | None, model: Any, training: bool) -> Batch:
        vp_stage = utils.get_attr_wrapped_model(model, "vp_stage")
        if self.config.model.transformer.sequence_packing_scheduler is not None:
            assert not self.fields, "Megatron's scheduler moves only a GPT's fields between ranks"
            return self._scheduled(iterator, model, vp_stage)
        if not self.reads_data(vp_stage):
            return dict.fromkeys(["input_ids", "position_ids", "attention_mask", "loss_mask"])

        is_reader = parallel_state.get_tensor_model_parallel_rank() == 0
        sample = next(iterator) if iterator is not None and is_reader else {}
        batch = self._shared_in_tensor_group(sample, training)
        documents = self._document_ids(batch | sample) if self.takes_document_ids else None
        if self.takes_document_ids:
            batch["cu_seqlens"] = batch["cu_seqlens_padded"] = None
        own = {name: self._task_field(name, sample, batch) for name in self.fields}
        batch = self._split(batch)
        return {
            "input_ids": batch["tokens"],
            "position_ids": batch["position_ids"],
            "attention_mask": batch["attention_mask"] if documents is None else documents,
            "labels": batch["labels"],
            "loss_mask": batch["loss_mask"],
            "packed_seq_params": self._packing(batch, training),
        } | own

    def _split(self, batch: Batch) -> Batch:
        """Packed into one row if it has documents' bounds, and cut to this context rank's share."""
        return utils.get_batch_on_this_cp_rank(
            utils.flatten_batch_for_packed_sequences(batch),
            dynamic_cp=False,
            cp_group=parallel_state.get_context_parallel_group(),
            use_per_sequence_balancing=self.config.data.use_per_sequence_balancing(),
        )

    def _task_field(self, name: str, sample: Batch, batch: Batch) -> Tensor:
        kind = self.fields[name]
        tokens = batch["tokens"]
        shape = tokens.shape if kind.shape is None else (len(tokens), *kind.shape)
        values = tokens.new_empty(shape, dtype=kind.dtype)
        if sample:
            values.copy_(sample[name].reshape(shape), non_blocking=True)
        if (group := parallel_state.get_tensor_model_parallel_group()).size() > 1:
            torch.distributed.broadcast(values, group=group, group_src=0)
        if kind.shape is None:  # Upstream splits only the keys that it knows.
            return self._split(batch | {"labels": values})["labels"]
        return values

    def _has_mtp(self, vp_stage: int | None) -> bool:
        model = self.config.model.transformer
        return mtp_on_this_rank(
            layout=model.pipeline_model_parallel_layout,
            mtp_num_layers=model.mtp_num_layers,
            ignore_virtual=False,
            vp_stage=vp_stage,
            pp_group=parallel_state.get_pipeline_model_parallel_group(),
        )

    def _shared_in_tensor_group(self, sample: Batch, training: bool) -> Batch:
        config, group = self.config, parallel_state.get_tensor_model_parallel_group()
        batch: Batch = dict.fromkeys(_FIELDS.split())
        for name in batch.keys() & sample.keys():
            batch[name] = sample[name].to(self.device, non_blocking=True)
        if group.size() == 1:
            return batch
        return utils.get_batch_on_this_tp_rank(
            batch,
            has_cu_seqlens=config.data.has_cu_seqlens(),
            dynamic_cp=False,
            create_attention_mask_in_dataloader=config.data.creates_attention_mask(),
            broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
            broadcast_group=group,
            cp_size=config.model.transformer.context_parallel_size,
            tp_rank=group.rank(),
            micro_batch_size=self.micro_batch_size(training),
            seq_length=config.model.transformer.max_seq_length_per_sample,
            mtp_on_this_rank=True,  # Sends every field, whatever the stage.
        )

    def _document_ids(self, batch: Batch) -> Tensor | None:
        """From the sample itself where this rank has read it, to spare a wait for the device."""
        dataset = self.config.data.dataset
        padded = batch["cu_seqlens_padded"]
        starts = batch["cu_seqlens"] if padded is None else padded
        if starts is None and not dataset.reset_attention_mask:
            return None
        tokens = batch["tokens"]
        group = self.host_group()
        if group is None or group.rank() == 0:
            ids = document_ids(tokens.cpu(), dataset.tokenizer.eod, starts)
        else:
            ids = torch.empty(len(tokens), tokens.shape[1] + 1, dtype=torch.long)
        if group is not None:
            torch.distributed.broadcast(ids, group=group, group_src=0)
        return ids

    def _packing(self, batch: Batch, training: bool) -> PackedSeqParams | None:
        if batch["cu_seqlens"] is None:
            return None
        starts, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"].max())
        padded = None if batch["cu_seqlens_padded"] is None else batch["cu_seqlens_padded"][0]
        if training:
            update_seqlen_stats_from_cu_seqlens(starts)
        return PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=starts,
            cu_seqlens_kv=starts,
            cu_seqlens_q_padded=padded,
            cu_seqlens_kv_padded=padded,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            tokens_per_sample=self.config.model.transformer.max_seq_length_per_sample,
        )

    def _scheduled(self, iterator: Iterator[Batch] | None, model: Any, vp_stage: Any) -> Batch:
        transformer = self.config.model.transformer
        values = get_batch_on_this_rank_for_sequence_packing(
            iterator,
            vpp_size=transformer.virtual_pipeline_model_parallel_size,
            mtp_on_this_rank=self._has_mtp(vp_stage),
            vp_stage=vp_stage,
            dynamic_cp=transformer.dynamic_context_parallel,
            pg_collection=utils.get_attr_wrapped_model(model, "pg_collection"),
            config=transformer,
            dynamic_cp_group_func=parallel_state.get_dynamic_data_context_parallel_groups,
            dynamic_tp_cp_group_func=parallel_state.get_dynamic_tensor_data_context_parallel_group,
        )
        names = (
            "input_ids labels loss_mask attention_mask position_ids packed_seq_params padding_mask"
        )
        return dict(zip(names.split(), values, strict=True))


def document_ids(tokens: Tensor, eod: int | None, starts: Tensor | None = None) -> Tensor:
    """Number each row's documents, for its tokens and its last label.

    Documents begin at `starts`, or else after each `eod`.
    """
    begins = torch.zeros(len(tokens), tokens.shape[1] + 1, dtype=torch.bool)
    if starts is not None:
        begins.scatter_(1, starts.cpu().long(), True)
        begins[:, -1] = tokens[:, -1] == eod  # `starts` ends here whether or not a document does.
    else:
        begins[:, 1:] = tokens == eod
    return begins.cumsum(dim=1)
