"""Keeps documents apart under a caller's own forward step, or stops the run.

Our step tells the model where documents end. A caller's may pass nothing, or a dense mask, which
Transformer Engine ignores and MTP's depths cannot read. Documents would then see each other.
"""

from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.errors import UsageError, reporting_mistakes
from megatron_ext.feature import Feature
from megatron_ext.kernels.attention import is_document_ids
from megatron_ext.kernels.backend import Kernels
from megatron_ext.training.batches import document_ids
from megatron_ext.training.run import Run

_INPUTS = ("input_ids", "position_ids", "attention_mask")


class CallersMasks(Feature):
    name = "masks under a caller's step"

    def is_on(self) -> bool:
        return self.command.has_callers_step

    def callbacks(self, run: Run) -> dict[str, Callback]:
        # A script can ask for it in its config too, or have no config for its data.
        dataset = run.config.data.dataset
        at_eod = self.args.reset_attention_mask or getattr(dataset, "reset_attention_mask", False)
        if not (at_eod or self.args.dataloader_inter_document_masking):
            return {}
        return {"DocumentMasks": DocumentMasks(run, at_eod)}


class DocumentMasks(Callback):
    def __init__(self, run: Run, at_eod: bool) -> None:
        self.eod = run.job.inputs.tokenizer.eod if at_eod else None
        self.model = run.config.model
        self.is_ours = getattr(self.model, "kernels", Kernels()).fused_attention

    def on_data_init_start(self, context: CallbackContext) -> None:
        for chunk in unwrap_model(context.model):
            if isinstance(chunk, LanguageModule):
                chunk.register_forward_pre_hook(self._with_documents, with_kwargs=True)

    def _with_documents(self, model: Any, positional: tuple, named: dict[str, Any]) -> Any:
        if named.get("packed_seq_params") is not None or len(positional) > len(_INPUTS):
            return None
        inputs = dict(zip(_INPUTS, positional, strict=False)) | named
        return (), inputs | {
            "attention_mask": self._mask(inputs.get("input_ids"), inputs.get("attention_mask"))
        }

    def _mask(self, tokens: Tensor | None, given: Tensor | None) -> Tensor:
        config = self.model.transformer
        if given is not None and self.is_ours and is_document_ids(given):
            return given
        is_whole = config.context_parallel_size == 1
        if self.eod is not None and is_whole and config.transformer_impl != "transformer_engine":
            if given is not None and not (self.is_ours and config.mtp_num_layers):
                return given
            if tokens is not None:
                return self._from_tokens(tokens)
        with reporting_mistakes():  # Here, since a script has nothing that would.
            raise UsageError(
                "the flags keep documents apart, but your forward step does not tell the model "
                "where they end. Pass it packed_seq_params, made from the batch's cu_seqlens (see "
                "--dataloader-inter-document-masking), or leave the step to megatron_ext.pretrain."
            )

    def _from_tokens(self, tokens: Tensor) -> Tensor:
        documents = document_ids(tokens.cpu(), self.eod)
        if self.is_ours:
            return documents
        own = documents[:, :-1].to(tokens.device)
        is_same = own[:, None, :, None] == own[:, None, None, :]
        return ~is_same.tril()  # In Megatron's masks, true hides.
