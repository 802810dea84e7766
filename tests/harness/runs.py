"""Tiny training runs, and a record of what happened in them."""

import shlex
from dataclasses import dataclass, field

from megatron_ext import pretrain
from tests.harness.corpora import VOCABULARY
from tests.harness.ranks import dist_url

# Large initial weights make attention sharp, so that a wrong mask or position shows in the loss.
TINY = f"""
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 64 --seq-length 32
    --max-position-embeddings 32 --micro-batch-size 2 --global-batch-size 8 --train-iters 5
    --lr 1e-3 --lr-decay-style constant --init-method-std 0.2 --hidden-dropout 0
    --attention-dropout 0 --tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --split 90,10,0
    --eval-iters 1 --no-compile
"""
GPT2 = ""
LLAMA = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
"""
LATENT = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --multi-latent-attention --q-lora-rank 16 --qk-layernorm
    --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8
    --rotary-scaling-factor 4 --mscale-all-dim 1
"""
EXPERTS = """
    --num-experts 4 --moe-layer-freq [0,1,1,1] --moe-ffn-hidden-size 16 --moe-router-topk 2
    --moe-shared-expert-intermediate-size 16 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 0.01
"""
DEEPSEEK = f"{LATENT} {EXPERTS} --num-nextn-predict-layers 2"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"


@dataclass
class Record:
    losses: list = field(default_factory=list)
    gradient_norms: list = field(default_factory=list)
    validation_losses: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)
    """Of the last step."""
    sharded: set = field(default_factory=set)
    """The names of the weights that tensor parallelism splits."""


def train(*flags, base=TINY, **hooks):
    """Run `TINY` with more flags, of which the last wins, in this process."""
    from megatron.training.callbacks import Callback

    record = Record()

    def named_parameters(context):
        for index, chunk in enumerate(context.model):
            for name, parameter in chunk.named_parameters():
                yield f"{index}." + name.replace("module.", ""), parameter

    class Recorder(Callback):
        def on_train_step_end(self, context):
            if "lm loss" in context.loss_dict:
                record.losses.append(float(context.loss_dict["lm loss"]))
            if context.grad_norm is not None:  # A step that overflows in fp16 has none.
                record.gradient_norms.append(float(context.grad_norm))

        def on_eval_end(self, context):
            if "lm loss" in context.total_loss_dict:
                record.validation_losses.append(float(context.total_loss_dict["lm loss"]))

        def on_train_end(self, context):
            for name, parameter in named_parameters(context):
                is_whole = not hasattr(parameter, "to_local")  # FSDP's are not.
                if is_whole and getattr(parameter, "main_grad", None) is not None:
                    record.weights[name] = parameter.detach().float().cpu().numpy().copy()
                    record.gradients[name] = parameter.main_grad.float().cpu().numpy().copy()
                if getattr(parameter, "tensor_model_parallel", False):
                    record.sharded.add(name)

    words = shlex.split(" ".join([base, *flags, f"--dist-url {dist_url()}"]))
    pretrain(words, **hooks | {"callbacks": [Recorder(), *hooks.get("callbacks", [])]})
    return record


def attempt(function, *arguments):
    """Its result, or the message of a refusal, which would otherwise end a shared worker."""
    try:
        return function(*arguments)
    except SystemExit as stop:
        if stop.code != 2:
            raise
        return str(stop.__cause__)


def stored_weights(step):
    """By name, whichever kernels and layout have saved them."""
    from megatron_ext.convert.fsdp import FSDPWeights
    from megatron_ext.convert.torch_dist import CheckpointReader

    is_torch_dist = (step / "metadata.json").exists()
    reader = CheckpointReader(step) if is_torch_dist else FSDPWeights(step)
    return {name: reader[name].double().numpy() for name in reader.shapes}


def weight_difference(step, other_step):
    ours, theirs = stored_weights(step), stored_weights(other_step)
    assert ours and ours.keys() == theirs.keys()
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


def update_error(resumed, unbroken):
    """How far two runs' third updates are apart, as a share of that update's size."""
    steps = resumed / "iter_0000003", unbroken / "iter_0000003", unbroken / "iter_0000002"
    ours, theirs, before = map(stored_weights, steps)

    def distance(weights):
        return sum(((weights[name] - theirs[name]) ** 2).sum() for name in theirs) ** 0.5

    return distance(ours) / distance(before)


def train_compiled(*flags):
    return train(*flags, base=TINY.replace("--no-compile", ""))


def largest_difference(record, reference):
    """Between the losses, and, relatively, between the gradient norms."""
    assert reference.losses and reference.gradient_norms
    losses = zip(
        record.losses + record.validation_losses,
        reference.losses + reference.validation_losses,
        strict=True,
    )
    norms = zip(record.gradient_norms, reference.gradient_norms, strict=True)
    differences = [*(abs(a - b) for a, b in losses), *(abs(a / b - 1) for a, b in norms)]
    return max(float("inf") if each != each else each for each in differences)
