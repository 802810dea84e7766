import json
import shlex

import pytest

from megatron_ext.arguments.parsing import read_command
from megatron_ext.cli import main
from megatron_ext.preflight.cluster import outside_any_job, validate_for_cluster
from megatron_ext.preflight.rehearse import rehearse
from megatron_ext.preflight.toy import Toy
from tests.harness.checking import SOUND


def test_a_giant_keeps_its_features_and_touches_nothing(tmp_path, capsys):
    outputs = f"--save {tmp_path}/a --load {tmp_path}/a --tensorboard-dir {tmp_path}/b"
    outputs += f" --wandb-project p --wandb-exp-name e --metrics-file {tmp_path}/m"
    flags = "--config deepseek-v3 --data-path x --world-size 1024 --fp8-format hybrid"
    main(f"rehearse {flags} {outputs} --skip-files --json".split())
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["done"] == ["train and save", "resume"]
    assert "--num-experts 256 -> 4" in report["shrunk"] and report["processes"] == 4
    assert "--fp8-format hybrid" in report["untried"] and not any(tmp_path.iterdir())


def test_the_toy_talks_to_no_service_and_keeps_the_tokenizers_files(tmp_path):
    flags = "--config tiny --run-workload-inspector-server --tokenizer-metadata m.json"
    with outside_any_job():
        command = read_command(flags.split())
        config = validate_for_cluster(command, skip_files=True).configs.final
        toy = Toy(command, config, tmp_path, skips_files=False, most=1)
        small = read_command(toy.words({}))
        validate_for_cluster(small, skip_files=True)
    assert small.problems == [] and small.args.metadata_path == "m.json"
    assert not small.args.enable_one_logger and not small.args.run_workload_inspector_server
    assert toy.untried == ["--run-workload-inspector-server"]


def test_real_data_is_read_and_left_alone_by_as_few_processes_as_asked(corpus, tmp_path, capsys):
    flags = SOUND.replace("--mock-data --skip-files", f"--data-path {corpus} --split 90,10,0")
    flags += " --world-size 2 --tensor-model-parallel-size 2 --max-processes 1"
    main(f"rehearse {flags} --data-cache-path {tmp_path}/cache --json".split())
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and len(report["losses"]) == 4 and not any(tmp_path.iterdir())
    assert report["processes"] == 1 and "tensor parallelism" in " ".join(report["untried"])


@pytest.mark.parametrize("flags", ["--lora-rank 8 --load x --finetune", "--retro-add-retriever"])
def test_other_models(flags):
    report, _ = rehearse(
        shlex.split(f"{SOUND} --seq-length 128 --max-position-embeddings 128 {flags}")
    )
    assert report.failure is None and report.done[-1] == "resume"


def test_what_the_cluster_would_refuse_is_not_shrunk_away(refusal):
    assert "is not a multiple of" in refusal(f"rehearse {SOUND} --num-attention-heads 7")
