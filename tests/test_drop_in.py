"""A script that takes only its parser from us trains as `megatron-ext train` does."""

import io
import shlex
import sys
from contextlib import redirect_stderr
from unittest import mock

import pytest

from megatron_ext import parse_and_validate_args, parse_args
from tests.data.samples import write_tiktoken
from tests.golden.runs import losses_in
from tests.harness import processes
from tests.harness.ranks import dist_url
from tests.harness.runs import LLAMA, TINY, attempt, train
from tests.te_on_cpu import script_globals

EXAMPLE = processes.ROOT / "docs/example/pretrain_gpt.py"


def validated_by_upstream():
    from megatron.training.arguments import validate_args
    from megatron.training.global_vars import set_args

    args = parse_args()
    args.lr = 1e-3  # What a script sets in between must stand.
    set_args(validate_args(args))
    return args


def plain_gpt(pre_process, post_process, config, **_):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import (
        get_gpt_layer_local_spec,
        get_gpt_mtp_block_spec,
    )
    from megatron.training import get_args

    args = get_args()
    layer = get_gpt_layer_local_spec(normalization=config.normalization)
    place = {"pre_process": pre_process, "post_process": post_process}
    if config.mtp_num_layers:
        place["mtp_block_spec"] = get_gpt_mtp_block_spec(config, layer, False)
    sizes = args.padded_vocab_size, args.max_position_embeddings
    return GPTModel(config, layer, *sizes, position_embedding_type="rope", **place)


def script(flags, parse=parse_and_validate_args, edit=lambda names: None, **options):
    """The example's losses on the last rank, and what it printed as notes."""
    from megatron.training.callbacks import Callback

    from megatron_ext.compat.globals import fresh_megatron
    from megatron_ext.drop_in import let_go

    losses = []

    class Recorder(Callback):
        def on_train_step_end(self, context):
            if "lm loss" in context.loss_dict:
                losses.append(float(context.loss_dict["lm loss"]))

    argv = ["script", *shlex.split(f"{TINY} {flags} --dist-url {dist_url()}")]
    with mock.patch.object(sys, "argv", argv), redirect_stderr(notes := io.StringIO()):
        try:
            with fresh_megatron():
                names = script_globals() if "transformer_engine" in sys.modules else {}
                exec(compile(EXAMPLE.read_text(), EXAMPLE, "exec"), names)
                edit(names)
                names["run"](parse(), callbacks=[Recorder()], **options)
        finally:
            let_go()
    return losses, notes.getvalue()


def provider_script(flags):
    return script(flags, model_provider=plain_gpt)


CASES = {
    "lightop": f"{LLAMA} --normalization LightopRMSNorm --extra-vocab-size 300",
    "own-tables": f"{LLAMA} --num-nextn-predict-layers 2 --mtp-loss-scale 0.5",
    "shared": f"{LLAMA} --num-nextn-predict-layers 1 --share-mtp-embedding-and-output-weight",
    "llama3": "--tokenizer-type Llama3Tokenizer --tokenizer-model {tiktoken}",
    "documents": "--reset-attention-mask --reset-position-ids --eod-mask-loss",
    "documents-mtp": f"{LLAMA} --reset-attention-mask --num-nextn-predict-layers 1",
    "no-validation": "--split 100,0,0",
    "ramp": "--rampup-batch-size 2 2 8 --skip-batches 2 --save {folder}/{way}",
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_either_parser_gives_our_losses(case, corpus, tmp_path):
    def flags(way):
        values = {"tiktoken": write_tiktoken(tmp_path / "t"), "folder": tmp_path, "way": way}
        return f"{CASES[case].format(**values)} --data-path {corpus} --lr 1e-3"

    expected = pytest.approx(train(flags("ours")).losses, abs=1e-5)
    assert script(flags("validated"))[0] == expected
    assert script(f"{flags('parsed')} --lr 5", validated_by_upstream)[0] == expected


@pytest.mark.parametrize(
    "layout",
    [
        "--pipeline-model-parallel-size 2 --num-nextn-predict-layers 1",
        "--tensor-model-parallel-size 2 --sequence-parallel --parallel-linear-impl overlap",
    ],
)
def test_on_two_ranks(layout, corpus, ranks):
    flags = f"{LLAMA} --data-path {corpus} {layout}"
    expected = ranks.run(2, train, flags)[1].losses
    assert ranks.run(2, script, flags)[1][0] == pytest.approx(expected, abs=1e-5)


def test_on_transformer_engine(corpus, te_ranks):
    flags = f"{CASES['own-tables']} --normalization LightopRMSNorm --data-path {corpus}"
    expected = te_ranks.run(1, train, flags)[0].losses
    assert te_ranks.run(1, script, flags)[0][0] == pytest.approx(expected, abs=1e-5)
    # Transformer Engine ignores a dense mask, and the example's step packs nothing.
    (refused,) = te_ranks.run(1, attempt, script, f"{flags} --reset-attention-mask")
    assert "does not tell the model where they end" in refused


@pytest.mark.slow
def test_in_processes_that_meet_by_their_flags(corpus, tmp_path):
    flags = f"{LLAMA} --data-path {corpus} --log-interval 1"
    place = ["--world-size=2", f"--dist-url=tcp://127.0.0.1:{processes.free_port()}"]
    command = [sys.executable, EXAMPLE, *f"{TINY} {flags}".split(), *place]
    results = processes.run_together([*command, "--rank=0"], [*command, "--rank=1"])
    assert [result.returncode for result in results] == [0, 0], results[0].stdout
    assert processes.losses_in(results[1].stdout) == pytest.approx(train(flags).losses, abs=1e-5)


@pytest.mark.slow
def test_our_saving_adapters_and_averages_take_effect(corpus, tmp_path):
    data = f"{LLAMA} --data-path {corpus} --log-interval 1"
    train(data, f"--save {tmp_path}/base --train-iters 1")
    flags = f"""
        {data} --pretrained-checkpoint {tmp_path}/base --lora-rank 2 --ema-decay 0.5 --lr 1e-2
        --auto-resume --save-interval 1 --keep-last-checkpoints 1 --heartbeat-timeout 60
    """
    expected = train(flags, f"--save {tmp_path}/ours").losses
    with pytest.raises(SystemExit):
        provider_script(f"{flags} --save {tmp_path}/script --exit-interval 2")
    provider_script(f"{flags} --save {tmp_path}/script")
    losses = losses_in(tmp_path / "script/metrics.jsonl")
    assert list(losses.values()) == pytest.approx(expected, abs=1e-4)
    (step,) = (tmp_path / "script").glob("iter_*")
    assert (step / "callbacks/EMA").is_dir()


def test_a_profile_is_written(corpus, tmp_path):
    window = "--profile --profile-step-start 1 --profile-step-end 2 --train-iters 2"
    script(f"--data-path {corpus} {window} --profile-dir {tmp_path}")
    assert [path.name for path in tmp_path.iterdir()] == ["trace_rank0_step2.json"]


def test_what_cannot_take_effect_gets_a_note(corpus):
    flags = f"{LLAMA} --mock-data --train-iters 1 --normalization LightopRMSNorm"
    _, notes = provider_script(f"{flags} --num-nextn-predict-layers 1 --transformer-impl torch")
    assert "--transformer-impl torch: no effect in a script that builds its own model" in notes
    assert "depths share the model's. They work if you leave the model" in notes
    _, notes = script(f"{flags} --retro-add-retriever --retro-chunk-length 8")
    assert "--retro-add-retriever, --retro-chunk-length 8: no effect in a script" in notes


def test_mistakes_are_told_as_ours_are(corpus):
    flags = f"--data-path {corpus} --load nowhere --finetune"
    assert "--load nowhere: no checkpoint there" in attempt(script, flags)
    on_a_gpu = f"--data-path {corpus} --distributed-backend nccl"
    assert "needs a GPU" in attempt(script, on_a_gpu, validated_by_upstream)


def test_upstreams_build_tokenizer_knows_ours(argv, tmp_path):
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

    from megatron_ext.compat.globals import fresh_megatron

    model = write_tiktoken(tmp_path / "t")
    argv(f"{TINY} --tokenizer-type Llama3Tokenizer --tokenizer-model {model}")
    with fresh_megatron():
        args = parse_and_validate_args()
        assert build_tokenizer(args).vocab_size == 262 + 256
        args.tokenizer_model = "elsewhere"
        assert "elsewhere: no such file" in attempt(build_tokenizer, args)
    assert (args.transformer_impl, args.device, args.retro_chunk_length) == ("torch", "cpu", 64)


def editing_the_config(change):
    def edit(names):
        register = names["set_run_config"]
        names["set_run_config"] = lambda config: (change(config), register(config))

    return edit


def test_the_scripts_config_stays_its_own(corpus):
    def change(config):
        config.data.dataset.reset_attention_mask = True
        config.tokenizer.vocab_size = 300

    flags = f"{LLAMA} --data-path {corpus}"
    expected = train(flags, "--reset-attention-mask --vocab-size 300").losses
    assert script(flags, edit=editing_the_config(change))[0] == pytest.approx(expected, abs=1e-5)


def test_a_config_need_not_describe_the_data(corpus):
    from megatron.training import argument_utils, get_args, get_tokenizer

    def edit(names):
        def datasets(counts):
            data = argument_utils.gpt_data_config_from_args(get_args())
            data.dataset.tokenizer = get_tokenizer()
            data.finalize()
            kind, config, _ = data.builder_inputs()
            return names["BlendedMegatronDatasetBuilder"](
                kind, counts, lambda: True, config
            ).build()

        def run(args, **options):
            model = argument_utils.gpt_config_from_args(args)
            names["set_run_config"](
                config := argument_utils.pretrain_cfg_container_from_args(args, model)
            )
            kind = names["ModelType"].encoder_or_decoder
            names["pretrain"](config, datasets, kind, names["forward_step"], **options)

        names["run"] = run

    flags = f"--data-path {corpus} --train-iters 2"
    assert script(flags, edit=edit)[0] == pytest.approx(train(flags).losses, abs=1e-5)


def test_a_providers_local_layers_keep_documents_apart(corpus):
    flags = f"{LLAMA} --data-path {corpus} --reset-attention-mask"
    expected = train(flags, "--transformer-impl local").losses
    assert provider_script(flags)[0] == pytest.approx(expected, abs=1e-5)


def loop_of_its_own(flags):
    """The embedding's rows, and the notes."""
    from megatron.training import get_run_config, initialize_megatron

    rows = []

    def edit(names):
        def loop(*_, **__):
            initialize_megatron(training=True)
            rows.append(get_run_config().model.vocab_size)

        names["pretrain"] = loop

    return rows, script(f"--mock-data {flags}", edit=edit)[1]


def test_a_loop_of_its_own_gets_the_vocabulary_and_a_warning(te_ranks):
    rows, notes = loop_of_its_own("--extra-vocab-size 300 --ema-decay 0.5")
    assert rows == [640] and "--ema-decay 0.5: no effect in a loop" in notes
    fp8 = "--transformer-impl torch --bf16 --fp8-format hybrid"
    assert "--fp8-format: no effect in a loop" in te_ranks.run(1, loop_of_its_own, fp8)[0][1]


def test_what_would_train_wrongly_stops_the_run(corpus, tmp_path):
    def without_depths(**place):
        with mock.patch.object(place["config"], "mtp_num_layers", None):
            return plain_gpt(**place)

    def with_its_own_loss(names):
        names["build_loss_func"] = lambda _: (
            lambda mask, losses, model: (losses.mean(), {"own": losses.mean().detach()})
        )

    def refusal(flags, **options):
        return attempt(lambda: script(f"{LLAMA} --data-path {corpus} {flags}", **options))

    assert "has no depths" in refusal("--mtp-num-layers 1", model_provider=without_depths)
    assert "where they end" in refusal("--dataloader-inter-document-masking")
    teach = f"--logits-save-dir {tmp_path} --logits-save-top-k 4 --freeze-all-layers"
    train(LLAMA, f"--data-path {corpus} {teach}")
    assert "with this loss function" in refusal(
        f"--logits-load-dir {tmp_path}", edit=with_its_own_loss
    )


def test_parsing_alone_leaves_the_next_parse_and_the_values_alone(argv):
    from megatron.training.arguments import validate_args

    from megatron_ext.compat.globals import fresh_megatron

    with fresh_megatron():
        argv(f"{TINY} --world-size 4")
        parse_and_validate_args()
        argv(f"{TINY} --distributed-backend nccl")
        args = validate_args(parse_args())
    assert (args.world_size, args.distributed_backend) == (1, "nccl")
