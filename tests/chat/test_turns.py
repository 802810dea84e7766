"""The trained tokens, under templates that each have one habit of the real ones."""

import random

import pytest
import tokenizers
import transformers

from megatron_ext.chat.conversations import ConversationEncoder
from megatron_ext.chat.rows import read_row
from tests.chat import templates
from tests.data.samples import load

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
ASK = "{% if add_generation_prompt %}<|start|>assistant:CUE{% endif %}"


def template(body="{{ m.content }}", end="<|end|>{{ '\\n' }}", cue="", last=""):
    turn = "<|start|>{{ m.role }}:" + body + CALLS + end
    return (
        TOOLS + "{% for m in messages %}" + turn + "{% endfor %}" + ASK.replace("CUE", cue) + last
    )


UNTHOUGHT = "{{ m.content.split('</think>')[-1].lstrip() }}"
TEMPLATES = {
    "plain": template(),
    "forgets earlier reasoning": template(
        "{% if loop.last %}{{ m.reasoning }}{{ m.content }}{% else %}" + UNTHOUGHT + "{% endif %}"
    ),
    "opens the reasoning, and drops it": template(UNTHOUGHT, cue="{{ '<think>\\n' }}"),
    "can be told not to think": template(
        "{% if m.role == 'assistant' %}<t>{{ m.thinking }}</t>{% endif %}{{ m.content }}",
        cue="<t>{% if not enable_thinking %}</t>{% endif %}",
    ),
    "ends the whole text": template(last="{% if not add_generation_prompt %}<eos>{% endif %}"),
    "has no end token": template(end=""),
    "moves the system prompt": template(
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}{% endif %}{{ m.content }}"
    ),
    "takes arguments as text": template().replace(
        "c.function | tojson", "c.function.name + c.function.arguments"
    ),
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def trained(name, tmp_path, *messages, **row):
    encoder, notes = templates.byte_encoder(TEMPLATES[name], tmp_path), set()
    examples = encoder.encode(read_row({"messages": list(messages), **row}), notes)
    return [pair for each in examples for pair in templates.trained_texts(encoder, each)], notes


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_that_generation_gives(name, tmp_path):
    encoder, dice = templates.byte_encoder(TEMPLATES[name], tmp_path), random.Random(0)
    faults = {
        f for _ in range(25) for f in templates.own_faults(encoder, templates.random_row(dice))
    }
    assert faults == ({"with another opening, and a note"} if "opens" in name else set())


def test_the_mask_is_the_one_that_a_template_marks(tmp_path):
    marked = (
        "{% for m in messages %}<|start|>{{ m.role }}:{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}" + CALLS + "<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %} {% endfor %}" + ASK.replace("CUE", "")
    )
    encoder, dice = templates.byte_encoder(marked, tmp_path), random.Random(0)
    rows = (templates.random_row(dice) for _ in range(25))
    verdicts = {each for row in rows for each in templates.differences_from_marks(encoder, row)}
    assert verdicts == {"answers the same"}


ASKED = "<|start|>user:q<|end|>\n<|start|>assistant:"
THOUGHT = "<think>\nhm\n</think>\n\na"


def test_a_rewritten_turn_is_trained_in_a_text_of_its_own(tmp_path):
    chat = [say("user", "q"), say("assistant", THOUGHT), say("user", "q"), say("assistant", "b")]
    found, notes = trained("forgets earlier reasoning", tmp_path, *chat)
    assert found == [(ASKED, f"{THOUGHT}<|end|>"), (f"{ASKED}a<|end|>\n{ASKED}", "b<|end|>")]
    assert notes == {"are trained as several texts, since the template rewrites earlier turns"}


@pytest.mark.parametrize(
    "answer", [say("assistant", THOUGHT), say("assistant", "a", reasoning="hm")]
)
def test_reasoning_that_the_prompt_opens_is_kept(answer, tmp_path):
    found, notes = trained("opens the reasoning, and drops it", tmp_path, say("user", "q"), answer)
    assert (found, notes) == ([(f"{ASKED}<think>\n", "hm\n</think>\n\na<|end|>")], set())


@pytest.mark.parametrize(
    ("name", "end"), [("ends the whole text", "<|end|>"), ("has no end token", "<|start|>")]
)
def test_an_answer_ends_with_the_token_that_stops_generation(name, end, tmp_path):
    (pair,), _ = trained(name, tmp_path, say("user", "q"), say("assistant", ""))
    encoder = templates.byte_encoder(TEMPLATES[name], tmp_path)
    assert pair[1] == end == encoder.template.library.decode(encoder.stop_tokens())


@pytest.mark.parametrize("off", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_an_answer_of_weight_0_is_only_context(off, tmp_path):
    chat = [
        say("user", "q"),
        say("assistant", "a", **off),
        say("user", "q"),
        say("assistant", "a"),
    ]
    assert trained("plain", tmp_path, *chat)[0] == [(f"{ASKED}a<|end|>\n{ASKED}", "a<|end|>")]


def test_what_a_template_does_not_write_is_noted(tmp_path):
    careless = "{% for m in messages if m.role != 'system' %}{{ m.content }}<eos>{% endfor %}"
    call = {"function": {"name": "tide", "arguments": '{"port": "x"}'}}
    image = {"type": "image_url", "image_url": "x"}
    chat = [
        say("system", "q", mask=True),
        say("user", [{"type": "text", "text": "q"}, image]),
        say("assistant", None, tool_calls=[call], reasoning_content="q"),
    ]
    notes = set()
    row = {"messages": chat, "tools": [templates.TOOL], "id": 7}
    templates.byte_encoder(careless, tmp_path).encode(read_row(row), notes)
    lost = ["a system message", "a tool call", "reasoning", "their tools"]
    assert notes == {f"lose {part}, which the chat template does not write" for part in lost} | {
        "have a message with the key 'mask', which the template does not read",
        "have the key 'id', which is not read",
        "have content that is not text, such as an image, which is left out",
    }


def test_a_pair_is_tokenized_as_one_text(tmp_path):
    """Alone, a response would gain the space that SentencePiece puts before any text."""
    pieces = ["<eos>", "▁", "a", "b", "c", "▁a", "▁c", "▁ab"]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0)
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    fast.save_pretrained(tmp_path)
    tokenizer = load(f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}")
    chat = read_row({"prompt": "c a", "response": "bc"})
    (example,) = ConversationEncoder(tokenizer, None).encode(chat, set())
    assert fast.convert_ids_to_tokens(example.tokens.tolist()) == ["▁c", "▁ab", "c", "<eos>"]
    assert example.is_answer.tolist() == [False, True, True, True]


def test_parts_and_results_are_not_glued_into_the_text():
    parts = [{"type": "reasoning", "text": "hm"}, {"type": "text", "text": "a"}]
    row = {"messages": [say("human", "q"), say("function", [{"x": 1}]), say("assistant", parts)]}
    asked, result, answer = read_row(row).messages
    assert (asked["role"], result) == ("user", say("tool", '[{"x": 1}]'))
    assert (answer["content"], answer["thinking"]) == ("a", "hm")
