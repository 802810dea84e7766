import json

from megatron.training.callbacks import Callback

from tests.harness import stand_ins
from tests.harness.runs import TINY, train

WINDOW = "--profile --profile-step-start 1 --profile-step-end 3"


def optimizer_steps(path):
    events = json.loads(path.read_text())["traceEvents"]
    return sum(event["name"].startswith("Optimizer.step") for event in events)


def test_each_profiled_rank_writes_a_trace_of_the_window(ranks, corpus, tmp_path):
    ranks.run(2, train, f"--data-path {corpus} {WINDOW} --profile-dir {tmp_path}/all")
    traces = sorted((tmp_path / "all").iterdir())
    assert [path.name for path in traces] == ["trace_rank0_step3.json", "trace_rank1_step3.json"]
    assert [optimizer_steps(path) for path in traces] == [2, 2]

    cut_short = f"{WINDOW} --train-iters 2 --profile-ranks 1 --use-pytorch-profiler"
    ranks.run(2, train, f"--data-path {corpus} {cut_short} --profile-dir {tmp_path}/one")
    assert [path.name for path in (tmp_path / "one").iterdir()] == ["trace_rank1_step2.json"]


def test_roctracer_runs_during_the_window(corpus, tmp_path, monkeypatch):
    tracing, seen = stand_ins.build_roctracer(tmp_path), []
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))

    class Watch(Callback):
        def on_train_step_end(self, context):
            seen.append(tracing.value)

    train(f"--data-path {corpus} {WINDOW} --use-hip-profiler", callbacks=[Watch()])
    assert seen == [0, 1, 1, 0, 0]


def test_the_hip_profiler_without_roctracer_is_an_error(refusal):
    assert "libroctracer64.so" in refusal(f"train {TINY} --mock-data {WINDOW} --use-hip-profiler")
