"""What a task can do inside a running job: load a second model, generate, and add batch fields."""

import pytest
import torch
from megatron.core import parallel_state
from megatron.training.callbacks import Callback

from megatron_ext import features
from megatron_ext.errors import UsageError
from megatron_ext.feature import BatchField, Feature
from megatron_ext.inference.frozen_model import load_frozen_model
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.training.pretraining import Pretraining
from tests.harness.ranks import dist_url
from tests.harness.runs import DROPOUT, LATENT, LLAMA, attempt, train

TOKENS = torch.arange(5, 37)[None]
PROMPT = [3, 1, 4]
FOUND = {}


class SecondModel(Feature):
    name = "a second model"
    switch = "seed"

    def is_on(self):
        return not self.args.skip_train  # The second model's own command has that flag.

    def callbacks(self, run):
        return {"SecondModel": Use(run.job)}


class Use(Callback):
    def __init__(self, job):
        self.job = job

    def on_train_step_end(self, context):
        if context.train_state.iteration != 1:
            return
        state = dict(vars(context.train_state))
        (chunk,) = load_frozen_model(self.job, FOUND["folder"])
        assert vars(context.train_state) == state
        FOUND["is_frozen"] = not any(each.requires_grad for each in chunk.parameters())
        FOUND["weights"] = {name: each.numpy() for name, each in chunk.named_parameters()}
        try:
            model = LanguageModel.in_job(self.job, [chunk])
            FOUND["logits"] = model.logits(TOKENS).numpy()
            FOUND["generated"] = continuation(model)
            continuation(LanguageModel.in_job(self.job, context.model))
        except UsageError as error:
            FOUND["refusal"] = str(error)


def continuation(model):
    return Generator(model, DecodingOptions(max_new_tokens=6))([PROMPT])[0][0].tokens


def train_with(feature, flags, **given):
    before = features.BUILT_IN
    features.BUILT_IN = (*before, f"{__name__}:{feature}")
    FOUND.clear()
    FOUND.update(given)
    try:
        return train(flags), dict(FOUND)
    finally:
        features.BUILT_IN = before


def with_second_model(flags, folder):
    """The losses with and without it, and what it gave."""
    record, found = train_with("SecondModel", flags, folder=folder)
    return record.losses, train(flags).losses, found


@pytest.fixture(scope="module")
def other(corpus, tmp_path_factory):
    """A checkpoint of another architecture than the job's, with its logits and continuation."""
    folder = tmp_path_factory.mktemp("other")
    sizes = "--num-layers 2 --hidden-size 16 --padded-vocab-size 512 --train-iters 1"
    train(LLAMA, sizes, f"--data-path {corpus} --save {folder}")
    with open_checkpoint(folder) as model:
        weights = {name: each.numpy() for name, each in model.gpt.named_parameters()}
        return folder, model.logits(TOKENS).numpy(), continuation(model), weights


@pytest.mark.parametrize("size", [1, 2])
def test_a_second_model_and_generating_leave_the_run_as_it_was(size, other, corpus, ranks):
    folder, logits, generated, _ = other
    flags = f"--data-path {corpus} {DROPOUT} --train-iters 3 --tensor-model-parallel-size {size}"
    for losses, alone, found in ranks.run(size, with_second_model, flags, folder):
        assert losses == alone and len(losses) == 3
        assert found["is_frozen"] and found["generated"] == generated
        assert found["logits"] == pytest.approx(logits, abs=1e-4)


def test_each_stage_loads_its_part(other, corpus, ranks):
    folder, *_, weights = other
    flags = f"--data-path {corpus} {DROPOUT} --train-iters 3 --pipeline-model-parallel-size 2"
    results = ranks.run(2, with_second_model, flags, folder)
    for stage, (losses, alone, found) in enumerate(results):
        assert losses == alone and "does not support pipeline" in found["refusal"]
        for name, weight in found["weights"].items():
            assert (weight == weights[name.replace("layers.0", f"layers.{stage}")]).all(), name


def test_on_transformer_engine_it_generates_alike(other, corpus, te_ranks):
    folder, logits, generated, _ = other
    flags = f"--data-path {corpus} {DROPOUT} --train-iters 3"
    ((losses, alone, found),) = te_ranks.run(1, with_second_model, flags, folder)
    assert losses == alone and found["logits"] == pytest.approx(logits, abs=1e-4)
    assert found["generated"] == generated


def with_and_without_a_cache(folder, kernels):
    with open_checkpoint(
        folder, f"--transformer-impl={kernels}", f"--dist-url={dist_url()}"
    ) as model:
        cached = continuation(model)
        tokens = torch.tensor([PROMPT + cached[:-1]])
        return model.has_cache, cached, model.logits(tokens)[0, 2:].argmax(dim=1).tolist()


@pytest.mark.parametrize(
    "model", [f"{LLAMA} --window-size 2,0 --softmax-type learnable --qk-layernorm", LATENT]
)
def test_transformer_engines_layers_decode_with_a_cache(model, corpus, te_ranks, tmp_path):
    train(model, f"--num-layers 2 --train-iters 1 --data-path {corpus} --save {tmp_path}")
    ((has_cache, cached, whole),) = te_ranks.run(
        1, with_and_without_a_cache, tmp_path, "transformer_engine"
    )
    assert has_cache and cached == whole == with_and_without_a_cache(tmp_path, "torch")[2]


def continuation_with_own_rounding(folder):
    """Each rank's states differ, as those of GPUs that add their experts' outputs atomically."""
    flags = f"--expert-model-parallel-size 2 --dist-url {dist_url()}"
    with open_checkpoint(folder, *flags.split()) as model:
        random = torch.Generator().manual_seed(torch.distributed.get_rank())
        model.gpt.decoder.register_forward_hook(
            lambda *call: call[2] + torch.randn(call[2].shape, generator=random)
        )
        return continuation(model)


def test_ranks_that_share_experts_choose_the_same_tokens(corpus, ranks, tmp_path):
    train(LLAMA, f"--num-experts 2 --train-iters 1 --data-path {corpus} --save {tmp_path}")
    first, second = ranks.run(2, continuation_with_own_rounding, tmp_path)
    assert first == second and len(first) == 6


class WithFields(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples
        self.split = samples.index_split

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        return sample | {"halves": sample["labels"] / 2, "ends": sample["tokens"][[0, -1]]}


class FieldsTask(Pretraining):
    name = "a task with fields"

    def is_on(self):
        return True

    def datasets(self, run, counts, vp_stage):
        return [each and WithFields(each) for each in super().datasets(run, counts, vp_stage)]

    def batch_fields(self, run):
        return {"halves": BatchField(torch.float32), "ends": BatchField(torch.int64, (2,))}

    def forward_step(self, run):
        def step(iterator, model):
            batch = run.reader.read(iterator, model, model.training)
            halves, ends = batch.pop("halves"), batch.pop("ends")
            # A context rank's share begins and ends the row only if it is the first.
            has_ends = parallel_state.get_context_parallel_rank() == 0
            fits = not has_ends or torch.equal(ends, batch["input_ids"][:, [0, -1]])
            FOUND["fit"].append(fits and torch.equal(halves, batch["labels"] / 2))
            return model(**batch), lambda losses: (losses.mean(), {})

        return step


def fields_fit(flags):
    return train_with("FieldsTask", flags, fit=[])[1]["fit"]


@pytest.mark.parametrize("kind", ["tensor-model", "context"])
def test_a_tasks_fields_reach_each_rank_as_its_labels_do(kind, corpus, ranks):
    flags = f"--data-path {corpus} --train-iters 1 --eval-iters 0 --{kind}-parallel-size 2"
    assert ranks.run(2, fields_fit, flags) == [[True] * 4] * 2


@pytest.mark.slow
def test_a_model_with_another_tokenizer_is_refused(other, corpus):
    refused = attempt(with_second_model, f"--data-path {corpus} --vocab-size 300", other[0])
    assert "has another tokenizer than this run" in refused
