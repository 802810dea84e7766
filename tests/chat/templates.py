"""Random conversations, and two references for their masks: generation's prompts, and marks."""

import re
from argparse import Namespace

import numpy as np
import tokenizers
import transformers
from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.chat.conversations import ConversationEncoder
from megatron_ext.chat.rows import read_row
from megatron_ext.chat.turns import passages
from megatron_ext.data.tokenizers.registry import build_tokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Tide times.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A name."}},
            "required": ["port"],
        },
    },
}
_SPECIAL = re.compile(r"<\|[\w]+\|>|<\uff5c.+?\uff5c>|<\|?\w*turn\|?>|<end_of_\w+>|</s>|\[/?INST\]")


def byte_encoder(template, folder, eos="<eos>"):
    """A token for each byte, and one for each special token that the template spells."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    specials = sorted(set(_SPECIAL.findall(template or "")))
    core.add_special_tokens(["<s>", eos, *specials])
    if "<|END_OF_TURN_TOKEN|>" in specials:  # Cohere's is its tokenizer's end of text too.
        eos = "<|END_OF_TURN_TOKEN|>"
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, chat_template=template
    )
    fast.save_pretrained(folder)
    flags = Namespace(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    return ConversationEncoder(build_tokenizer(tokenizer_config_from_args(flags)), None)


def random_row(dice):
    """Only the assistant says words with @, and only the others words with #."""

    def words(sign):
        return " ".join(f"{sign}{dice.randrange(1000)}" for _ in range(dice.randint(1, 3)))

    def answer(question):
        said = dice.choice(["", "a", question.replace("#", "~"), words("@"), words("@")])
        message = {"role": "assistant", "content": said}
        thinks = dice.choice([None, None, "inline", "apart"])
        if thinks == "inline":
            message["content"] = f"<think>\n{words('%')}\n</think>\n\n{said}"
        elif thinks == "apart":
            message["reasoning_content"] = words("%")
        return message

    has_tools = dice.random() < 0.4
    messages = [{"role": "system", "content": words("#")}] if dice.random() < 0.3 else []
    for _ in range(dice.randint(1, 3)):
        question = words("#")
        messages.append({"role": "user", "content": question})
        if has_tools and dice.random() < 0.7:
            function = {"name": "tide", "arguments": {"port": words("&")}}
            call = {"id": "call12345", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "name": "tide", "content": words("#")})
        messages.append(answer(question))
        if dice.random() < 0.2:  # The very same words.
            messages[-1]["content"] = messages[-2]["content"] = "ok"
    return {"messages": messages} | ({"tools": [TOOL]} if has_tools else {})


def trained_texts(encoder, example):
    """Each run of trained tokens, with all the text before it."""
    decode = encoder.template.library.decode
    edges = np.flatnonzero(np.diff(example.is_answer, prepend=False, append=False))
    return [
        (decode(example.tokens[:start]), decode(example.tokens[start:end]))
        for start, end in edges.reshape(-1, 2)
    ]


def own_faults(encoder, row):
    """Each answer must follow generation's prompt, and hold its own words, its end and no more."""
    chat, notes = read_row(row), set()
    found = [pair for each in encoder.encode(chat, notes) for pair in trained_texts(encoder, each)]
    if len(found) != len(chat.trained):
        yield "WRONG number of answers"
    is_noted = any("does not begin" in note for note in notes)
    is_switched = any("enable_thinking" in note for note in notes)
    ending = encoder.template.ending
    for turn in chat.trained:
        message = chat.messages[turn]
        switches = [{}] + [{"enable_thinking": each} for each in (True, False) if is_switched]
        history = chat.messages[:turn]
        prompts = [encoder.template.apply(history, True, chat.tools, each) for each in switches]
        answers = [answer for before, answer in found if before in prompts]
        if not answers:
            yield "with another opening, and a note" if is_noted else "WRONG prompt"
        elif (
            "#" in answers[0] or message["content"].split("</think>")[-1].strip() not in answers[0]
        ):
            yield "WRONG words"
        elif not (message.get("tool_calls") or answers[0].endswith(ending.token or "")):
            yield "WRONG end"


def differences_from_marks(encoder, row):
    """Holds each answer against the last marked span of the conversation up to it."""
    template, chat = encoder.template, read_row(row)
    spans = {
        turn: (passage.text[:start], passage.text[start:end])
        for passage in passages(template, chat, set())
        for turn, (start, end) in zip(passage.turns, passage.answers, strict=True)
    }
    for turn, (prompt, ours) in spans.items():
        options = {"return_assistant_tokens_mask": True, "return_dict": True, "tokenize": True}
        marked = _marked(template, chat.messages[: turn + 1], chat.tools, options)
        text, start, end = marked
        yield _difference(prompt, ours, text[:start], text[start:end], template.ending)


def _marked(template, messages, tools, options):
    """The text, and where its last marked span is. transformers renders the marks."""
    library, seen = template.library, {}
    apply = library.apply_chat_template

    def also_marking(messages, **given):
        if given["tools"] is tools:
            seen.update(apply(messages, **given | options))
        return apply(messages, **given)

    library.apply_chat_template = also_marking
    try:
        template.apply(messages, False, tools)
    finally:
        del library.apply_chat_template
    edges = np.flatnonzero(np.diff(seen["assistant_masks"], prepend=0, append=0))
    start, end = (len(library.decode(seen["input_ids"][:edge])) for edge in edges[-2:])
    return library.decode(seen["input_ids"]), start, end


def _end_tokens(ending):
    return ending.token, ending.token_after_a_call, "<|tool_response>"  # Gemma 4's, after a call.


def _difference(prompt, ours, before, theirs, ending):
    kinds = []
    thought, closer, said = ours.partition("\n</think>\n\n")
    if closer and prompt.endswith("<think>\n") and thought not in theirs and theirs.endswith(said):
        return "TRL drops the reasoning that the prompt opens"
    if prompt != before and prompt.startswith(before):
        theirs = (before + theirs).removeprefix(prompt)
        kinds.append("TRL also trains the end of the prompt")
    elif prompt != before and before.startswith(prompt):
        theirs = before[len(prompt) :] + theirs
        kinds.append("TRL leaves out the start of the answer")
    if (
        ours != theirs
        and theirs.startswith(ours)
        and ending.trailer.startswith(theirs[len(ours) :])
    ):
        kinds.append("TRL also trains what follows the end token")
    elif ours != theirs and ours.removeprefix(theirs) in _end_tokens(ending):
        kinds.append("TRL leaves out the end token")
    elif ours != theirs:
        return f"WRONG against the marks: {ours!r} for {theirs!r}"
    return ", and ".join(kinds) or "answers the same"
