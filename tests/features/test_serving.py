"""serve and chat, against transformers, the `openai` client and lm-eval's `local-completions`."""

import contextlib
import io
import itertools
import json
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import requests
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.cli import main
from megatron_ext.features.serving import serve_command
from megatron_ext.features.serving.chat_command import _CONTROL
from megatron_ext.features.serving.text import Answer, Decoder
from megatron_ext.inference.decoding.engine import Engine
from megatron_ext.inference.model import LanguageModel
from tests.features.small_chat import POSITIONS, WORDS, scores_by_lm_eval
from tests.harness.ranks import dist_url

QUESTION = [{"role": "system", "content": "a log"}, {"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module")
def url(chat_model):
    flags = f"--load {chat_model[1]} --port 0 --served-model-name tiny --max-request-mb 0.1"
    command = [sys.executable, "-m", "megatron_ext", "serve", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield server.stdout.readline().decode().split()[-1]
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 130 and server.stdout.read() == b""
        finally:
            server.kill()


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return transformers.AutoTokenizer.from_pretrained(chat_model[0])


@pytest.fixture(scope="module")
def original(chat_model):
    return transformers.AutoModelForCausalLM.from_pretrained(chat_model[0])


@pytest.fixture(scope="module")
def greedy(original, tokenizer):
    def text(prompt, count):
        if isinstance(prompt, str):
            ids, ends = tokenizer.encode(prompt), [1]
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            ends = [1, 2]
        found = original.generate(torch.tensor([ids]), max_new_tokens=count, eos_token_id=ends)
        return tokenizer.decode(found[0, len(ids) :], skip_special_tokens=True)

    return text


def test_completions_are_those_of_transformers(client, greedy):
    assert [model.id for model in client.models.list()] == ["tiny"]
    prompts = ["the cat", "his dog lay"]
    asked = {"model": "tiny", "prompt": prompts, "temperature": 0, "max_tokens": 20, "n": 2}
    whole = client.completions.create(**asked)
    expected = [greedy(prompt, 20) for prompt in prompts for _ in range(2)]
    assert [choice.text for choice in whole.choices] == expected
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected and len(chunks) > 20 and last.usage == whole.usage

    stop = expected[0][8:11]
    cut = client.completions.create(**asked | {"stop": stop}).choices[0]
    assert (cut.text, cut.finish_reason) == (expected[0].partition(stop)[0], "stop")


def test_a_chat_is_that_of_transformers(client, greedy):
    asked = {"model": "tiny", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 9}
    (choice,) = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices
    assert (choice.message.content, choice.finish_reason) == (greedy(QUESTION, 9), "length")
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [3] * 9
    assert all(each.logprob == each.top_logprobs[0].logprob for each in choice.logprobs.content)
    with client.chat.completions.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(deltas) == choice.message.content


@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_the_prompt(client, original, tokenizer, new):
    prompt = "the cat é sat"
    ids = torch.tensor(tokenizer.encode(prompt))
    expected = original(ids[None]).logits[0, :-1].log_softmax(1).detach()
    asked = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 2, "temperature": 0}
    answer = client.completions.create(**asked, max_tokens=new)
    found = answer.choices[0].logprobs
    assert answer.choices[0].text.startswith(prompt) and answer.usage.completion_tokens == new
    assert len(found.tokens) == len(ids) + new and found.token_logprobs[0] is None
    own = expected.gather(1, ids[1:, None])[:, 0].tolist()
    assert found.token_logprobs[1 : len(ids)] == pytest.approx(own, abs=1e-4)
    best = [max(each.values()) for each in found.top_logprobs[1 : len(ids)]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert found.text_offset[found.tokens.index(" sat")] == prompt.index(" sat")


def test_32_clients_get_what_each_would_get_alone(client):
    def ask(number):
        asked = {"model": "tiny", "max_tokens": 5 + number, "seed": number}
        asked |= {"temperature": number % 3 / 2, "top_p": 0.9, "frequency_penalty": number % 2}
        text = " ".join(WORDS[: 1 + number % 11])
        if number % 4:
            return client.completions.create(prompt=text, **asked).choices[0].text
        chunks = client.chat.completions.create(
            messages=[{"role": "user", "content": text}], stream=True, **asked
        )
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32)))
    assert together == [ask(number) for number in range(32)] and len(set(together)) == 32


def test_lm_eval_scores_it_as_the_export(url, chat_model, task_folder):
    # The harness adds a BOS only with a tokenizer of its own, and keeps two positions free.
    common = f"max_length={POSITIONS // 2}"
    own = f"tokenizer_backend=huggingface,tokenizer={chat_model[0]},add_bos_token=True"
    served = f"base_url={url}/completions,model=tiny,max_length={POSITIONS // 2 + 2}"
    remote = "batch_size=4,custom_prefix_token_id=0"  # It takes a BOS of 0 for none.
    for ours, theirs in {own: "add_bos_token=True", remote: "add_bos_token=False"}.items():
        found = scores_by_lm_eval(task_folder, "local-completions", f"{served},{ours}")
        direct = f"pretrained={chat_model[0]},dtype=float32,{common},{theirs}"
        expected = scores_by_lm_eval(task_folder, "hf", direct, device="cpu")
        assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "other"}, 404, "is called 'tiny'"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias: not supported"),
        ({"stop": "a" * 300, "tool_choice": "none"}, 400, "at most 256"),
        ({"temperature": -1}, 400, "temperature"),
        ({"prompt": [5, 9999]}, 400, "9999 is outside"),
        ({"prompt": []}, 400, "no tokens"),
        ({"prompt": "\ud800"}, 400, "JSON"),
        ({"max_tokens": POSITIONS}, 400, f"limit of {POSITIONS}"),
        ({"n": 10**9}, 400, "limit of 272"),
        ({"prompt": "a" * 100_000}, 413, "0.1 MB"),
    ],
)
def test_a_wrong_request_gets_its_reason(url, body, status, words):
    answer = requests.post(f"{url}/completions", json={"prompt": "a"} | body)
    assert answer.status_code == status and words in answer.json()["error"]["message"]


def test_a_web_page_cannot_use_an_open_server(url):
    assert requests.get(f"{url}/models", headers={"Origin": "null"}).status_code == 403


def while_serving(flags, use):
    """Serve in this process, while a thread calls `use` with the address. Gives what it returns."""
    serving, futures = serve_command._serving, []

    @contextlib.contextmanager
    def with_a_client(app, listener, worker):
        with serving(app, listener, worker), ThreadPoolExecutor(1) as pool:
            futures.append(pool.submit(use, serve_command._url(listener)))
            futures[0].add_done_callback(lambda _: worker.stop())
            yield

    with mock.patch.object(serve_command, "_serving", with_a_client):
        main(shlex.split(f"serve --port 0 --dist-url {dist_url()} {flags}"))
    return futures[0].result() if futures else None


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(chat_model, stream):
    may_go_on, step, steps = threading.Event(), Engine.step, []

    def held(engine):
        step(engine)
        steps.extend(row.prompt for row in engine.running)
        if [5] in steps:
            may_go_on.wait(30)

    def wait_for(root, taken):
        for _ in range(3000):
            if sum(requests.get(f"{root}/health").json().values()) == taken:
                return
            time.sleep(0.01)
        raise TimeoutError

    def use(root):
        body = {"prompt": [5], "max_tokens": 90, "temperature": 0, "stream": stream}
        text = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n"
        address = ("127.0.0.1", int(root.rpartition(":")[2]))
        with contextlib.ExitStack() as clients:
            clients.callback(may_go_on.set)
            running, waiting = (
                clients.enter_context(socket.create_connection(address)) for _ in "ab"
            )
            for count, each in enumerate((running, waiting), 1):
                each.sendall((head + text).encode())
                wait_for(root, count)
            assert requests.post(f"{root}/v1/completions", json=body).status_code == 429
            waiting.close()
            running.close()
            wait_for(root, 1)  # The held step still has its row.
            time.sleep(0.1)
        return requests.post(f"{root}/v1/completions", json={"prompt": [7], "n": 2}).status_code

    with mock.patch.object(Engine, "step", held):
        assert while_serving(f"--load {chat_model[1]} --batch-size 1 --max-waiting 1", use) == 200
    assert steps.count([5]) <= 2


def test_a_prompt_that_overflows_ends_only_its_own_request(chat_model):
    embed = LanguageModel.embed

    def overflowing(model, tokens, positions):
        hidden, angles = embed(model, tokens, positions)
        return hidden / (tokens.T != 77)[..., None], angles

    def use(root):
        bodies = ({"prompt": [each], "temperature": 0, "max_tokens": 3} for each in (5, 77, 5))
        return [requests.post(f"{root}/v1/completions", json=body).json() for body in bodies]

    with mock.patch.object(LanguageModel, "embed", overflowing):
        before, failed, after = while_serving(f"--load {chat_model[1]}", use)
    assert "not finite" in failed["error"]["message"] and before["choices"] == after["choices"]


def ask_with_and_without_the_key(root):
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 9}
    assert requests.post(f"{root}/v1/chat/completions", json=body).status_code == 401
    with openai.OpenAI(base_url=f"{root}/v1", api_key="secret") as client:
        (model,) = client.models.list()
        assert model.max_model_len == 40
        return client.chat.completions.create(model=model.id, **body).choices[0].message.content


def test_a_split_model_serves_behind_a_key(chat_model, greedy, ranks):
    flags = (
        f"--load {chat_model[1]} --tensor-model-parallel-size 2 --api-key secret --max-length 40"
    )
    answers = ranks.run(2, while_serving, flags, ask_with_and_without_the_key)
    assert answers == [greedy(QUESTION, 9), None]


def test_an_address_is_checked_before_the_model_is_loaded(refusal, monkeypatch):
    monkeypatch.delenv("MEGATRON_EXT_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(f"serve --load a --port {taken.getsockname()[1]}")
    with mock.patch.object(socket, "create_server") as bind:
        assert "needs a key" in refusal("serve --load a --host 0.0.0.0")
        bind.assert_not_called()
        monkeypatch.setenv("MEGATRON_EXT_API_KEY", "secret")
        assert "needs a key" not in refusal("serve --load a --host 0.0.0.0")


@given(
    st.text("at é€\n", max_size=12),
    st.lists(st.text("at é", min_size=1, max_size=3), max_size=2),
)
def test_streamed_text_is_the_whole_text_up_to_a_stop(tokenizer, text, stops):
    wrapped = mock.Mock(detokenize=tokenizer.decode)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    answer = Answer(Decoder(wrapped, tokenizer.encode("é")), [1], stops)
    pieces = []
    for count, token in enumerate([*tokens, 1], 1):
        pieces.append(answer.add(token, False))
        seen = tokenizer.decode(tokens[:count])
        if answer.finish_reason:
            break
        assert not any(stop in seen for stop in stops)
    assert "".join(pieces) == min(
        [text, *(seen.partition(s)[0] for s in stops if s in seen)], key=len
    )


@given(st.text("a\n鑫😀", min_size=1, max_size=4), st.text("a\n鑫😀", max_size=4))
def test_a_tokenizer_that_falls_back_on_bytes_spoils_no_character(prompt, text):
    def detokenize(tokens, skip_special_tokens):
        pieces = ["a" if each == ord("a") else f"<0x{each:02X}>" for each in tokens]
        return tokenizers.decoders.ByteFallback().decode(pieces)

    decoder = Decoder(mock.Mock(detokenize=detokenize), list(prompt.encode()))
    assert "".join(map(decoder.add, text.encode())) == text


def chatted(flags, lines):
    with (
        mock.patch.object(sys, "stdin", io.StringIO("\n".join(lines))),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        main(shlex.split(f"chat --system 'a log' --dist-url {dist_url()} {flags}"))
    return output.getvalue()


def test_chat_remembers_until_it_is_cleared(chat_model, greedy, ranks, capsys):
    first = greedy(QUESTION, 6)
    again = [*QUESTION, {"role": "assistant", "content": first}, QUESTION[1]]
    answers = "".join(f"{each}\n" for each in (first, greedy(again, 6), first))
    expected = "".join(each for each in answers if each.isprintable() or each in "\n\t")
    lines = ["the cat", "", "the cat " * 99, "the cat", "/clear", "the cat", "/exit", "a"]
    flags = f"--load {chat_model[1]} --max-new-tokens 6"
    assert chatted(flags, lines) == expected
    assert "there is room for 91" in capsys.readouterr().err
    assert ranks.run(2, chatted, f"{flags} --tensor-model-parallel-size 2", lines) == [expected, ""]


def test_chat_outlasts_its_positions_and_an_interrupt(chat_model, capsys):
    step, count = Engine.step, itertools.count()

    def interrupted(engine):
        if next(count) == 2:
            signal.raise_signal(signal.SIGINT)
        step(engine)

    with mock.patch.object(Engine, "step", interrupted):
        chatted(f"--load {chat_model[1]} --max-new-tokens 20 --min-new-tokens 20", ["a"] * 4)
    notes = capsys.readouterr().err
    assert notes.count("has reached --max-new-tokens") == 3 and "oldest messages" in notes


def test_a_template_file_replaces_the_tokenizers(chat_model, greedy, tmp_path):
    (tmp_path / "template").write_text("<s>{{ messages[-1].content }}")
    flags = f"--load {chat_model[1]} --chat-template {tmp_path}/template"

    def use(root):
        body = {"messages": QUESTION, "temperature": 0, "max_tokens": 4}
        answer = requests.post(f"{root}/v1/chat/completions", json=body).json()
        return answer["choices"][0]["message"]["content"]

    expected = greedy("the cat", 4)
    assert while_serving(flags, use) == expected != greedy(QUESTION, 4)
    printed = chatted(f"{flags} --max-new-tokens 4", ["the cat"])
    assert printed == _CONTROL.sub("", expected) + "\n"
