"""The page, in a real Chromium. The tests share one server, one page, and two runs."""

import json
import os
import re
import shlex
import signal
import time
import urllib.error
import urllib.request

import psutil
import pytest
import torch
import transformers
from playwright.sync_api import expect, sync_playwright

from megatron_ext.arguments.settings import split_words
from megatron_ext.files.metrics_reader import read_metrics, series
from megatron_ext.ui.run_status import status_of
from megatron_ext.ui.runs import Run, find_runs
from tests.features.small_chat import WORDS, save_chat_model
from tests.harness.processes import free_port
from tests.ui.browsing import CHROMIUM, Visitor, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
RUNS = "the page's runs"
MARKUP = "<img src=x onerror=alert(1)> ${7*7} {{x}}"
CHINESE = re.compile("[\u4e00-\u9fff]")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    yield folder
    for run in find_runs(folder / RUNS).values():
        for pid in run.living():
            os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def server(home):
    with serving(home, f"--runs-dir={RUNS}") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def visitor(browser, server):
    visitor = Visitor(browser, locale="en-GB")
    visitor.page.goto(server.address)
    visitor.sees("#findings", "Check finds mistakes")
    return visitor


def afresh(visitor):
    visitor.opens("Set up")
    visitor.types(lr="?")
    visitor.sees("#field-lr", "Enter a number")
    visitor.clicks("Empty the form")
    expect(visitor.field("lr")).to_have_value("")
    expect(visitor["#field-lr .problem"]).to_have_count(0)
    return visitor


@pytest.fixture
def user(visitor):
    yield afresh(visitor)
    assert visitor.faults == []


def watches(user, name):
    user.opens("Runs")
    user[f'#run-list [data-choice="{name}"]'].click()
    user.sees("#run-status h2", name)


def status(request):
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code


# The form.


def test_a_bad_value_is_marked_at_its_field(user):
    user.types(lr="abc")
    user.sees("#field-lr .problem", "Enter a number")
    expect(user["#field-lr .input-container"]).to_have_css("outline-style", "solid")
    box, message = user.field("lr").bounding_box(), user["#field-lr .problem"].bounding_box()
    assert abs(message["x"] - box["x"]) < 10 and 0 < message["y"] - box["y"] < 60
    user.photographs("mistake")

    # So is one that only the check can find, even in a folded section.
    user.unfolds("Advanced")
    user.types(lr="", weight_decay="-1")
    user["button.label-wrap"].filter(has_text="Advanced").click()
    user.checks("Weight decay")
    expect(user["#field-weight_decay .problem"]).to_be_visible()


def test_memory_with_its_unit_is_taken_and_anything_else_marked(user):
    user.types(gpu_memory="80GB")
    user.checks()
    user.opens("Memory plan")
    user.sees("#plan", "of the usable 72.0 GB")
    user.types(gpu_memory="plenty")
    user.sees("#field-gpu_memory .problem", "Enter a size")
    expect(user["#findings"]).not_to_contain_text("No errors")


def test_a_changed_form_leaves_no_old_command_to_copy(user):
    user.types(train_iters=30)
    user.checks()
    assert "--train-iters 30" in user.copies()
    user.types(train_iters=40)
    user.sees("#findings", "has changed since the last check")
    expect(user["#command"]).to_be_hidden()
    user.checks()
    assert "--train-iters 40" in user.copies()


def test_nothing_is_lost_that_is_typed_right_after_a_click(user):
    user.clicks("Empty the form")
    user.field("train_iters").press_sequentially("123456", delay=100)
    user.checks("123,456 steps")


def test_only_the_tasks_own_fields_show(user):
    expect(user["#field-dpo_beta, #field-lora_rank, #field-hf_model"].first).to_be_hidden()
    user.ticks("DPO", "Use LoRA", "A checkpoint")
    for name in ("dpo_beta", "lora_rank", "pretrained_checkpoint"):
        expect(user.field(name)).to_be_visible()
    for name in ("grpo_group_size", "recipe", "tokenizer_model"):
        expect(user[f"#field-{name}"]).to_be_hidden()


def test_a_pasted_script_is_sized_and_a_click_applies_a_layout(user):
    user.unfolds("Paste", "Layout")
    user.page.get_by_label("A training command").fill(
        "NODES=2\nLAYOUT=(--pipeline-model-parallel-size 2 --tensor-model-parallel-size 1)\n"
        'torchrun --nnodes $NODES --nproc_per_node 8 pretrain_gpt.py "${LAYOUT[@]}" \\\n'
        "  --config llama3-8b --data-path /data/corpus --cuda-graph-impl local  # Big.\n"
    )
    user.clicks("Fill the form")
    expect(user.field("world_size")).to_have_value("16")
    user["button.label-wrap"].filter(has_text="Paste").click()
    user.ticks("The files are on the cluster")
    user.types(gpu_memory=40)
    user.checks("It does not fit")
    expect(user["#findings"]).not_to_contain_text("No errors")
    user.opens("Memory plan")
    user.sees("#plan", "planned without the effect of --cuda-graph-impl")
    expect(user["#plan .bar .part"]).to_have_count(2 * 4)
    total, limit = user["#plan .total"].first, user["#plan .bar .limit"].first
    activations = user["#plan .part.activations"].first.bounding_box()
    assert limit.bounding_box()["x"] < activations["x"] + activations["width"]
    assert total.bounding_box()["x"] + total.bounding_box()["width"] <= 1280

    layout = user["#plan tr[data-choice]"].first
    expect(layout).to_be_visible()
    tensor, *_, peak, _, _ = layout.locator("td").all_inner_texts()
    user.photographs("plan")
    layout.click()
    user.sees("#findings", "No errors")
    user.sees("#plan .fit", f"It fits: a device needs {peak}")
    expect(user.field("tensor_model_parallel_size")).to_have_value(tensor)
    assert "#SBATCH --nodes=2" in user.copies("slurm", "SLURM script")


def test_chinese_is_the_browsers_choice_and_values_outlast_a_recipe_and_a_reload(browser, server):
    user = Visitor(browser, locale="zh-CN")
    user.page.goto(server.address)
    user.sees("#findings", "检查")
    user.unfolds("并行布局", "验证、保存", "高级设置")
    user.sees("#field-extra", "JSON 对象")
    for selector in (".field .help", '.field [data-testid="block-info"]', "button.label-wrap"):
        texts = user[f"{selector}:visible"].all_inner_texts()
        assert len(texts) >= 7 and [text for text in texts if not CHINESE.search(text)] == []

    user.types(lr="0.125", data_path="corpus", train_iters=7)
    user.picks(user.field("recipe"), "llama3-8b")
    expect(user.field("seq_length")).to_have_attribute("placeholder", "8192")
    user.ticks("规划集群任务", "文件位于集群上")
    user.clicks("检查")
    user.sees("#plan .layouts", "应用")
    assert not re.search("[a-z]{3,} [a-z]{3,}", user["#plan"].inner_text())
    user.page.evaluate("scrollTo(0, 0)")
    user.photographs("chinese")

    user.ticks("English")
    user.sees("#field-lr", "the learning rate at each iteration would be different.")
    user.page.reload()
    expect(user.field("lr")).to_have_value("0.125")
    expect(user.field("recipe")).to_have_value("llama3-8b")
    user.sees("#field-lr", "Learning rate")
    assert user.faults == []
    user.page.close()


# Runs.


def test_a_run_that_diverges_has_failed_and_says_why(user):
    user.types(lr="1e12")
    user.starts("too fast")
    user.sees("#run-status", "Failed")
    user.sees("#run-status .reason", "diverged in step 2")
    user.photographs("failed")


def test_a_run_that_is_killed_has_failed_and_says_why(user, home):
    user.starts("killed")
    os.kill(Run(home / RUNS / "killed").living()[0], signal.SIGKILL)
    user.sees("#run-status", "Failed")
    user.sees("#run-status .reason", "killed by SIGKILL")


def test_start_runs_the_command_that_check_has_judged(user, home):
    user.unfolds("Advanced")
    user.picks(user.field("sharding"), "zero3")
    user.types(name="zero3", train_iters=4)
    user.checks()
    judged = shlex.split(user.copies().replace("\\\n", ""))[2:]
    user.starts("zero3")
    user.sees("#run-status", "Finished")
    *started, rendezvous = split_words(Run(home / RUNS / "zero3").record().flags)
    assert started == split_words(judged) and rendezvous.flag == "--dist-url"


@pytest.fixture(scope="module")
def tuned(visitor, home):
    """A LoRA fine-tune of a Hugging Face folder. Returns what the data's preview showed."""
    save_chat_model(home / "my model")
    with (home / "bob's chats.jsonl").open("w") as file:
        for word in [MARKUP, *WORDS]:
            turns = [{"role": "user", "content": word}, {"role": "assistant", "content": "a log"}]
            print(json.dumps({"messages": turns}), file=file)
    user = afresh(visitor)
    user.ticks("Fine-tune (SFT)", "A Hugging Face model", "Use LoRA")
    user.unfolds("Validation, saving", "Advanced")
    user.types(hf_model="my model", data_path="bob's chats.jsonl", lora_rank=4, lr="3e-2")
    user.types(train_iters=30, export_hf="tuned model", extra="--no-compile --num-workers 0")
    user.checks()
    user.opens("Data preview")
    user.sees("#preview", "row 1:")
    row = user["#preview pre"].first
    preview = row.inner_text(), row.locator("mark").all_inner_texts()
    user.page.evaluate("scrollTo(0, 0)")
    user.photographs("fine-tune")
    user.starts("tuned")
    user.sees("#run-status", "Finished")
    user.sees("#run-notes", "--hf-model sets")
    return preview


def test_a_lora_fine_tune_from_a_hugging_face_folder(tuned, home):
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, after = (load(home / name).state_dict() for name in ("my model", "tuned model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "_proj" in name}
    _, losses = series(read_metrics(home / RUNS / "tuned"), "train", "loss")
    assert losses[-1] < losses[0] / 2


def test_a_path_with_a_space_and_an_apostrophe_is_one_path(tuned, home):
    flags = Run(home / RUNS / "tuned").record().flags
    (data,) = (each for each in split_words(flags) if each.flag == "--data-path")
    assert data.values == ("bob's chats.jsonl",)


def test_the_preview_marks_the_trained_tokens_and_shows_text_as_text(tuned):
    assert tuned == (
        f"<s>u: {MARKUP}<turn>a: a log<turn>",
        [" a log<turn>"],
    )  # A token has the space.


def test_a_chat_with_a_model_that_stays_loaded(user, tuned, server):
    def asks(text, turns):
        user.page.get_by_label("Message", exact=True).fill(text)
        user.clicks("Send")
        expect(user["#transcript .turn"]).to_have_count(turns)
        expect(user["#transcript .assistant"].last).to_have_text("a log")
        return {each.pid for each in psutil.Process(server.pid).children()}

    watches(user, "tuned")
    user.clicks("Try it")
    user.page.get_by_label("number input for Temperature").fill("0")
    processes = asks("cat", 2)
    user.sees("#model-status", "step 30")
    user.photographs("try")
    user.clicks("New conversation")
    expect(user["#transcript .turn"]).to_have_count(0)
    assert asks("dog", 2) == processes

    user.page.get_by_label("Most new tokens").fill("1")
    user.page.get_by_label("Message", exact=True).fill(MARKUP)
    user.clicks("Send")
    expect(user["#transcript .user"].last).to_have_text(MARKUP)
    user.page.get_by_label("Most new tokens").fill("500")
    user.page.get_by_label("Message", exact=True).fill("mat")
    user.clicks("Send")
    user.sees("#transcript .reason", "500 new ones are above the limit")


@pytest.fixture(scope="module")
def endless(visitor, home):
    """It validates from step 30 on. Until a test lets it go on, it is paused before that."""
    user = afresh(visitor)
    user.unfolds("Validation, saving", "Advanced")
    user.types(train_iters=10**5, eval_interval=30, log_interval=1, extra="--num-workers 0")
    user.types(name="endless")
    user.clicks("Start")
    run = Run(home / RUNS / "endless")
    deadline = time.monotonic() + 180
    while "iteration        2/" not in run.log():
        assert time.monotonic() < deadline, run.log()
        time.sleep(0.02)
    pauses(run)
    user.sees("#run-status h2", "endless")
    return run


def pauses(run):
    """It would take a core from the browser."""
    os.kill(run.living()[0], signal.SIGSTOP)


def goes_on(run):
    os.kill(run.living()[0], signal.SIGCONT)


def test_both_curves_appear_live(endless, user):
    watches(user, "endless")
    expect(user["#plot .curve.train"]).to_be_visible()
    expect(user["#plot .curve.validation"]).to_have_count(0)
    goes_on(endless)
    expect(user["#plot .curve.validation"]).to_be_visible()
    user.sees("#run-status", re.compile(r"Running.*of 100,000 · about .* left"))
    pauses(endless)


def test_the_log_wraps_and_stays_where_it_is_scrolled(endless, user):
    watches(user, "endless")
    log = user["#log pre"]
    goes_on(endless)
    expect(log).to_contain_text("validation loss")
    assert log.evaluate("log => log.scrollWidth <= log.clientWidth")
    log.evaluate("log => { log.scrollTop = 100; }")
    user.sees("#log p", "holds still")
    text = log.inner_text()
    for _ in range(2):  # Updates do arrive.
        expect(user["#run-status .facts"]).not_to_have_text(user["#run-status .facts"].inner_text())
    assert (log.evaluate("log => log.scrollTop"), log.inner_text()) == (100, text)
    log.evaluate("log => { log.scrollTop = log.scrollHeight; }")
    expect(log).not_to_have_text(text)
    pauses(endless)


def test_two_runs_are_compared_on_any_metric(endless, tuned, user):
    watches(user, "endless")
    user.picks(user.page.get_by_label("Compare with"), "tuned")
    user.page.keyboard.press("Escape")
    expect(user['#plot .train[data-run="tuned"]']).to_be_visible()
    user.photographs("compare")
    user.picks(user.page.get_by_label("Metric", exact=True), "grad_norm")
    user.sees("#plot svg", "gradient norm")
    expect(user["#plot .curve"]).to_have_count(2)
    _, norms = series(read_metrics(endless.folder.with_name("tuned")), "train", "grad_norm")
    user.sees("#plot .legend", f"tuned · training {norms[-1]:.4g}")

    user.ticks("中文")
    expect(user["#plot .axis"]).to_have_text(["步数", "梯度范数"])
    user.photographs("compare-chinese")
    user.ticks("English")


def test_a_stopped_run_continues_with_one_click(endless, user):
    watches(user, "endless")
    goes_on(endless)
    user.clicks("Stop")
    user.sees("#run-status", "Stopped")
    reached = read_metrics(endless.folder)[-1]["step"]
    user.sees("#run-status", f"step {reached:,} of 100,000 · saved at step {reached:,}")
    user.clicks("Continue")
    user.sees("#run-status", "Running")
    pauses(endless)
    records = map(json.loads, (endless.folder / "metrics.jsonl").read_text().splitlines())
    assert [each["step"] for each in records if each["event"] == "start"] == [0, reached]


def test_a_password_keeps_others_out(browser):
    """An empty page will do, and starts much faster than ours."""
    import gradio

    from megatron_ext.ui.server import launch

    with gradio.Blocks(analytics_enabled=False) as page:
        gradio.HTML("<h1>Inside</h1>")
    launch(page, "127.0.0.1", port := free_port(), "secret")
    try:
        assert status(f"http://127.0.0.1:{port}/config") == 401
        user = Visitor(browser)
        user.page.goto(f"http://127.0.0.1:{port}")
        user.page.get_by_label("username").fill("anyone")
        user.page.get_by_label("password").fill("secret")
        user.clicks("Login")
        user.sees("h1", "Inside")
        user.page.close()
    finally:
        page.close()


def test_only_runs_outlive_the_server(endless, visitor, server, home):
    """It comes last, since it ends the server."""
    assert status(urllib.request.Request(server.address, headers={"Host": "other.invalid"})) == 400
    visitor.page.close()
    record = endless.record()
    of_the_run = {pid for pid, _ in [record.supervisor, *record.processes]}
    family = psutil.Process(server.pid).children(recursive=True)
    helpers = [each for each in family if each.pid not in of_the_run]
    helpers = [each for each in helpers if each.status() != psutil.STATUS_ZOMBIE]
    assert len(helpers) >= 2
    server.terminate()
    _, alive = psutil.wait_procs(helpers, timeout=10)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert status_of(find_runs(home / RUNS)["endless"]).state == "running"
