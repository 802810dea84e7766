import json
import shlex
import tempfile
from pathlib import Path

import pytest

from megatron_ext.arguments.parsing import read_command
from megatron_ext.cli import main
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from megatron_ext.preflight.rehearse import make_toys, rehearse
from megatron_ext.preflight.toy import Toy
from megatron_ext.preflight.toy_layouts import Layout
from tests.harness.checking import SOUND


@pytest.mark.slow
def test_a_giant_keeps_its_features_and_touches_nothing(tmp_path, capsys):
    outputs = f"--save {tmp_path}/a --load {tmp_path}/a --tensorboard-dir {tmp_path}/b"
    outputs += f" --wandb-project p --wandb-exp-name e --metrics-file {tmp_path}/m"
    flags = "--config deepseek-v3 --data-path x --world-size 1024 --fp8-format hybrid"
    main(f"rehearse {flags} {outputs} --skip-files --json".split())
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["done"] == ["train and save", "resume"]
    assert "--num-experts 256 -> 4" in report["shrunk"] and report["processes"] == 4
    layouts = [toy["parallelism"] for toy in report["toys"]]
    assert layouts == [["tensor", "pipeline", "expert"], ["data", "expert"]]
    assert "parallelism" not in " ".join(report["untried"])
    assert "--fp8-format hybrid" in report["untried"] and not any(tmp_path.iterdir())


def test_the_toy_talks_to_no_service_and_keeps_the_tokenizers_files(tmp_path):
    flags = "--config tiny --run-workload-inspector-server --tokenizer-metadata m.json"
    with outside_any_job():
        command = read_command(flags.split())
        config = validate_for_cluster(command, skip_files=True).configs.final
        toy = Toy(command, config, tmp_path, skips_files=False, layout=Layout())
        small = read_command(toy.words({}))
        validate_for_cluster(small, skip_files=True)
    assert small.problems == [] and small.args.metadata_path == "m.json"
    assert not small.args.enable_one_logger and not small.args.run_workload_inspector_server
    assert toy.untried == ["--run-workload-inspector-server"]


@pytest.mark.slow
def test_real_data_is_read_and_left_alone_by_as_few_processes_as_asked(corpus, tmp_path, capsys):
    flags = SOUND.replace("--mock-data --skip-files", f"--data-path {corpus} --split 90,10,0")
    flags += " --world-size 2 --tensor-model-parallel-size 2 --max-processes 1"
    main(f"rehearse {flags} --data-cache-path {tmp_path}/cache --json".split())
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and len(report["losses"]) == 4 and not any(tmp_path.iterdir())
    assert report["processes"] == 1 and "tensor parallelism" in " ".join(report["untried"])


@pytest.mark.parametrize("flags", ["--lora-rank 8 --load x --finetune", "--retro-add-retriever"])
@pytest.mark.slow
def test_other_models(flags):
    report, _ = rehearse(
        shlex.split(f"{SOUND} --seq-length 128 --max-position-embeddings 128 {flags}")
    )
    assert report.failure is None and report.done[-1] == "resume"


def test_what_the_cluster_would_refuse_is_not_shrunk_away(refusal):
    assert "is not a multiple of" in refusal(f"rehearse {SOUND} --num-attention-heads 7")


def toys_of(flags, scratch):
    """Each toy's own command, as its ranks will see it."""
    with outside_any_job():
        toys, _ = make_toys(shlex.split(f"{SOUND} {flags}"), scratch)
        commands = [read_command(toy.words({})) for toy in toys]
        for command in commands:
            validate_for_cluster(command, skip_files=True)
    assert [command.problems for command in commands] == [[]] * len(toys)
    return toys, [command.args for command in commands]


@pytest.mark.parametrize("most", [2, 4])
def test_each_kind_of_parallelism_is_in_some_toy(most, tmp_path):
    sizes = ["tensor_model", "pipeline_model", "expert_model", "expert_tensor", "context"]
    flags = " ".join(f"--{kind}_parallel_size 2" for kind in sizes)
    flags += " --num-experts 4 --disable-bias-linear --sequence-parallel --world-size 32"
    flags += " --use-distributed-optimizer --num-distributed-optimizer-instances 2"
    flags += " --decoder-last-pipeline-num-layers 1"
    _, jobs = toys_of(f"{flags} --max-processes {most} --ckpt-format torch", tmp_path)
    # That format cannot hold experts that are split further than the other layers.
    assert all(job.expert_tensor_parallel_size <= job.tensor_model_parallel_size for job in jobs)
    assert all(job.world_size <= most for job in jobs)
    for dest in [f"{kind}_parallel_size" for kind in [*sizes, "data"]]:
        assert max(getattr(job, dest) for job in jobs) == 2, dest
    assert max(job.num_distributed_optimizer_instances for job in jobs) == 2
    assert any(job.decoder_last_pipeline_num_layers for job in jobs)


def test_a_hybrid_toy_has_what_a_cpu_can_run_and_names_the_rest(tmp_path):
    flags = "--hybrid-layer-pattern M*|K-|M*|M-/M* --pipeline-model-parallel-size 2"
    flags += " --mamba-head-dim 16 --position-embedding-type rope"
    (toy,), (job,) = toys_of(flags, tmp_path)
    assert job.hybrid_layer_pattern == "M*-|M*-|M*-|M*-/M*-"
    assert "the hybrid model's K layers" in toy.untried


def test_a_flag_that_only_the_toy_cannot_have_is_named(tmp_path):
    flags = "--optimizer-cuda-graph --num-experts 4 --disable-bias-linear --moe-latent-size 16"
    (toy,), _ = toys_of(f"{flags} --moe-use-norm-before-up-proj", tmp_path)
    assert {"--optimizer-cuda-graph", "--moe-use-norm-before-up-proj"} < set(toy.untried)


def test_a_hybrids_toy_keeps_its_conversations_rather_than_its_mtp(tmp_path):
    flags = "--sft --hybrid-layer-pattern *-/*- --position-embedding-type rope"
    (toy,), (job,) = toys_of(flags, tmp_path)
    assert job.sft and "the hybrid model's MTP" in toy.untried


def test_a_toy_keeps_older_activation_checkpointing(tmp_path):
    _, (job,) = toys_of("--activations-checkpoint-method block", tmp_path)
    assert (job.recompute_granularity, job.recompute_method) == ("full", "block")


def test_a_toy_has_a_pad_token_and_an_fsdp_that_a_cpu_can_run(tmp_path):
    (toy,), (job,) = toys_of("--sft --use-megatron-fsdp --megatron-fsdp-version 2", tmp_path)
    assert job.null_tokenizer_pad_id in range(job.vocab_size) and job.megatron_fsdp_version == 1
    assert "--megatron-fsdp-version 2" in toy.untried


@pytest.mark.slow
def test_a_failure_shows_the_exception_and_keeps_the_whole_log(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(f"rehearse {SOUND} --init-method-std 1e38 --rerun-mode disabled"))
    verdict, where = capsys.readouterr().out.split("error: toy 1 failed: ")[1].rsplit("\n", 2)[:2]
    log = Path(where.removeprefix("The whole log is in "))
    assert stop.value.code == 1 and verdict.startswith("the run diverged in step 1")
    assert log.parent == tmp_path and not list(tmp_path.glob("rehearsal-*"))
    assert all(
        part in log.read_text() for part in ("--init-method-std 1e38", "layout", "Traceback")
    )
