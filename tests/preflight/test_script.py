"""--script, on launch scripts as users write them. Any "real" launcher here only leaves a mark."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from megatron_ext.cli import main
from megatron_ext.errors import UsageError
from megatron_ext.preflight.script.expansion import expanded
from megatron_ext.preflight.script.launchers import LAUNCHERS
from tests.harness.checking import judged
from tests.harness.processes import ROOT

RUN = "pretrain_gpt.py --lr 1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """It holds `real/`, whose programs and pretrain_gpt.py write the file `started`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "real").mkdir()
    for name in ("torchrun", "srun", "mpirun", "ssh", "scancel"):
        (tmp_path / "real" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
        (tmp_path / "real" / name).chmod(0o755)
    (tmp_path / "pretrain_gpt.py").write_text(f"open('{tmp_path}/started', 'w')")
    yield tmp_path
    assert not (tmp_path / "started").exists()


def write(script, name="launch.sh"):
    Path(name).write_text(textwrap.dedent(script).lstrip())


def read(script, typed=""):
    write(script)
    with expanded(["--script", "launch.sh", *shlex.split(typed)]) as words:
        return shlex.join(words)


def failure(script, typed=""):
    with pytest.raises(UsageError) as error:
        read(script, typed)
    return str(error.value)


@pytest.mark.slow
def test_a_whole_batch_script_is_checked_planned_and_rehearsed(folder, capsys, refusal):
    (folder / "work dir").mkdir()
    (folder / "work dir" / "site.yaml").write_text("extends: tiny\nseed: ${oc.env:SEED}\n")
    write("""
        #!/bin/bash
        #SBATCH -N2 --ntasks-per-node=1  # One torchrun on each.
        #SBATCH --gres=gpu:h100:4
        set -euxo pipefail
        cd "$(dirname "$0")/work dir"
        export SEED=$(python -c 'print(6 * 7)')
        nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
        DISTRIBUTED=(--nnodes ${#nodes[@]} --nproc_per_node $SLURM_GPUS_ON_NODE
            --master_addr "${nodes[0]}" --node_rank '$SLURM_NODEID')
        ARGS=(--config site.yaml --global-batch-size $1)
        command="torchrun ${DISTRIBUTED[@]} pretrain_gpt.py ${ARGS[@]}"
        eval 'nohup srun -l --container-image nemo.sqsh bash -c "exec $command"' 2>&1 | tee log
        touch after
    """)
    before = dict(os.environ)
    main(["check", "--json", "--script", "launch.sh", "--", "64"])
    shown = capsys.readouterr()
    found = json.loads(shown.out)
    assert found["ok"] and found["world_size"] == 8 and found["size"]["accumulation_steps"] == 2
    assert found["values"]["--seed"]["value"] == "42"
    assert "world size of 8 (torchrun: 2 x 4)" in shown.err
    assert dict(os.environ) == before and Path.cwd() == folder
    assert (folder / "work dir/log").exists() and not (folder / "work dir/after").exists()

    main(["plan", "--json", "--script=launch.sh", "--", "64"])
    assert json.loads(capsys.readouterr().out)["world_size"] == 8
    assert "8 data-parallel ranks" in refusal("rehearse --script launch.sh -- 60")


@pytest.mark.parametrize(
    ("line", "world_size"),
    [
        (f"python3 -u -m torch.distributed.launch --use_env --nproc_per_node=4 {RUN}", 4),
        (
            f"exec python -W ignore -m torch.distributed.run --nnodes 1:3 --nproc-per-node 2 {RUN}",
            6,
        ),
        (f"CUDA_VISIBLE_DEVICES=0,1,2 torchrun --standalone --nproc-per-node gpu {RUN}", 3),
        (f"nohup python -u {RUN} >/dev/null 2>&1 &", 1),
        (f"WORLD_SIZE=5 RANK=4 python {RUN}", 5),
        (f"srun -N 3 --ntasks-per-node 4 --mpi pmix numactl -N 0 python {RUN}", 12),
        (f"srun -n2 apptainer exec --nv a.sif torchrun --nnodes 2 --nproc-per-node 8 {RUN}", 16),
        (f"mpirun --allow-run-as-root -np 6 --mca btl self -x A=1 env B=2 python {RUN}", 6),
        (f"printf 'a slots=4\\nb slots=4' >hosts; mpirun --hostfile hosts python {RUN}", 8),
        (f"deepspeed --num_nodes 2 --num_gpus 2 {RUN}", 4),
        (f"deepspeed --include localhost:0,1,2 {RUN}", 3),
        (f"sbatch --nodes 7 --wrap 'srun python {RUN}'", 7),
        (f"f() {{ python {RUN}; }}; export -f f; srun -n 3 bash -c f", 3),
        ("megatron-ext train --lr 1", 1),
        ("torchrun --nproc-per-node 2 -m megatron_ext train --lr 1", 2),
    ],
)
def test_each_launcher_gives_the_flags_and_the_world_size(line, world_size):
    assert read(line) == f"--lr 1 --world-size {world_size}"


def test_torchruns_words_are_split_as_torchrun_splits_them():
    parser = get_args_parser()
    for action in parser._actions:
        value = [] if action.nargs == 0 else [str(next(iter(action.choices or "2")))]
        starts_no_python = action.dest in ("help", "print_completion", "no_python")
        for flag in () if starts_no_python else action.option_strings:
            words = [flag, *value, "fork", "--nnodes", "9"]
            theirs, ours = parser.parse_args(words), LAUNCHERS["torchrun"](words, {})
            assert ours.command[-3:] == [theirs.training_script, *theirs.training_script_args], flag
            assert ours.processes == int(theirs.nnodes[-1]) * int(theirs.nproc_per_node), flag


def test_our_own_slurm_launcher_is_read():
    script = f"bash {ROOT}/scripts/launch/slurm.sh --nodes 2 --ntasks-per-node 8 -- tiny --seed 3"
    assert read(script) == "--config tiny --seed 3 --exit-signal-handler --world-size 16"


@pytest.mark.parametrize(
    "script",
    [
        f"export PATH=$PWD/real:/usr/bin:/bin; nohup torchrun {RUN}",
        f"PATH=$PWD/real srun python {RUN}",
        f'BIN=$PWD/real; "$BIN/mpirun" -np 1 python {RUN}',
        f"srun $PWD/real/torchrun {RUN}",
        f'run() {{ command -v "$1" && "$@"; }}; run $PWD/real/srun python {RUN}',
        f"/no/such/conda/bin/python3.10 {RUN}",
        f"export PYTHONPATH=/fork; exec {sys.executable} {RUN}",
    ],
)
def test_a_launcher_that_is_called_past_the_path_starts_nothing(script):
    assert read(script) == "--lr 1 --world-size 1"


@pytest.mark.parametrize("line", ["exec $PWD/real/srun python", "env PATH=$PWD/real torchrun"])
def test_a_call_that_cannot_be_replaced_is_stopped(line):
    assert "would pass the stand-ins" in failure(f"{line} {RUN}")


def test_other_machines_and_jobs_are_left_alone():
    error = failure(f"PATH=$PWD/real:$PATH; scancel 5; ssh node torchrun {RUN}")
    assert "Not run: scancel 5" in error and "Not run: ssh node torchrun" in error


def test_the_guard_leaves_the_shells_state_as_bash_has_it():
    script = """
        set -u; IFS=:; program=echo
        [[ ab =~ (a)(b) ]]; $program last >/dev/null; word=$_
        false | true; codes="${PIPESTATUS[*]}"; false; code=$?
        python pretrain_gpt.py "${BASH_REMATCH[2]} $word $codes $code"
    """
    write(f'python() {{ printf %s "$2"; }}\n{textwrap.dedent(script)}', "plain.sh")
    plain = subprocess.run(["bash", "plain.sh"], capture_output=True, text=True, check=True)
    assert shlex.split(read(script))[0] == plain.stdout == "b last 1:0 1"


def test_python_that_does_not_train_really_runs(folder):
    Path("count.py").write_text("import sys; print(int(sys.argv[2]) * 2); sys.exit(3)")
    script = """
        steps=$(srun $(which python) count.py --train-iters 4) || code=$?
        python3 - <<<"open('made', 'w')"
        torchrun convert.py
        torchrun our_fork.py --micro-batch-size $code --train-iters $steps --save '$$x'
    """
    assert read(script) == "--micro-batch-size 3 --train-iters 8 --save '$x' --world-size 1"
    assert (folder / "made").exists()


def test_a_later_call_can_be_chosen():
    script = "set -e; for rate in 1 2; do python pretrain_gpt.py --lr $rate; done"
    assert read(script, "--script-call 2") == "--lr 2 --world-size 1"
    assert "ended after training call 2" in failure(script, "--script-call 3")


def test_typed_flags_beat_the_scripts_and_keep_their_folder(folder):
    (folder / "corpus.idx").touch()
    script = f'cd real; torchrun {RUN} --bf16 --mock-data --save out --seed "$1"'
    words = read(script, "--lr=2 --fp16 --world-size 4 --data-path 1 corpus -- '; x'")
    typed = f"--lr 2 --fp16 --world-size 4 --data-path 1 {folder}/corpus"
    assert words == f"--save out --seed '; x' {typed}"


def test_the_clusters_software_and_network_stay_out_of_this_process():
    write(f"export A=1 PYTHONPATH=/fork GLOO_SOCKET_IFNAME=ib0; mpirun -x B=2 python {RUN}")
    before = {name: os.getenv(name) for name in ("PATH", "PYTHONPATH", "GLOO_SOCKET_IFNAME")}
    with expanded(["--script", "launch.sh"]):
        assert (os.environ["A"], os.environ["B"]) == ("1", "2")
        assert {name: os.getenv(name) for name in before} == before


def test_a_script_that_never_trains_is_ended_in_time_with_its_children(folder):
    script = "(while :; do echo >>beats; sleep 0.05; done) & echo waiting for data; sleep 100"
    error = failure(script, "--script-timeout 1.5")
    assert "in 1.5 s" in error and "waiting for data" in error
    beats = (folder / "beats").stat().st_size
    time.sleep(0.3)
    assert (folder / "beats").stat().st_size == beats


@pytest.mark.parametrize(
    ("script", "typed", "message"),
    [
        ("set -u; echo $DATA", "", "DATA: unbound variable"),
        ("exit 3", "", "exit code 3 before a training call"),
        ("#!/usr/bin/env python\n", "", "not a bash script"),
        ("true\r\n", "", "Windows line ends"),
        ("", "--script absent.sh", "No such file"),
        ("", "--script-timeout nan", "must be a number above 0"),
        ("", "7b", "own words go after --"),
    ],
)
def test_a_mistake(script, typed, message):
    assert message in failure(script, typed)


def test_the_flag_is_refused_where_no_script_would_be_run():
    Path("run.yaml").write_text("script: launch.sh")
    assert "only on the command line" in judged("--config run.yaml").errors[0]
