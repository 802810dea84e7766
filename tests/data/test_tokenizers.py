import base64
import json
import unicodedata

import pytest
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from megatron.core.tokenizers.utils.build_tokenizer import SUPPORTED_TOKENIZERS, build_tokenizer
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import BertTokenizer

from megatron_ext.cli import main
from megatron_ext.data.corpus import Corpus, has_other_tokenizer
from megatron_ext.data.tokenizers import registry
from megatron_ext.errors import UsageError
from megatron_ext.preflight.check import check
from megatron_ext.preprocess.batch_encoding import encoder_of
from megatron_ext.preprocess.decoders import quick_decoder
from tests.data.samples import (
    END,
    RANKED,
    TEXTS,
    hugging_face,
    load,
    preprocess,
    sequences_in,
    stored,
    tokenizer_config,
    write_jsonl,
    write_tiktoken,
    write_variant,
)
from tests.harness.runs import TINY

TEXT_TYPES = [kind for kind in SUPPORTED_TOKENIZERS if "Multimodal" not in kind]
# Upstream downloads a tokenizer to build these, so their libraries are the reference instead.
DOWNLOADED = ["GPT2BPETokenizer", "BertWordPieceLowerCase", "BertWordPieceCase"]
MAKERS = ["Llama3Tokenizer", "QwenTokenizer", "DeepSeekV2Tokenizer"]
UNSEEN = ["  two  spaces \n\n\ttab ", "한국어 ∑ 🦀", "x" * 3000]


@pytest.fixture(scope="module")
def folder(bpe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")
    Tokenizer.from_file(str(bpe / "tokenizer.json")).model.save(str(folder))
    write_tiktoken(folder / "ranks")
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(RANKED)
    ]
    (folder / "tik.json").write_text(json.dumps(entries))
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the The quick fox dog ##s . , 1 2 3"
    (folder / "vocab.txt").write_text("\n".join(words.split()))
    return folder


@pytest.fixture(scope="module")
def flags_of(folder, bpe, sentencepiece_model):
    pieces = f"--tokenizer-model {sentencepiece_model}"
    files = {
        "HuggingFaceTokenizer": f"--tokenizer-model {bpe}",
        "SFTTokenizer": f"--tokenizer-model {bpe} --sft-tokenizer-prompt-format default",
        "TikTokenizer": f"--tokenizer-model {folder}/tik.json --vocab-size {len(RANKED) + 1000}",
        "NullTokenizer": "--vocab-size 500",
        "GPT2BPETokenizer": f"--vocab-file {folder}/vocab.json --merge-file {folder}/merges.txt",
        "BertWordPieceLowerCase": f"--vocab-file {folder}/vocab.txt",
        "BertWordPieceCase": f"--vocab-file {folder}/vocab.txt",
        "SentencePieceTokenizer": pieces,
        "GPTSentencePieceTokenizer": pieces,
        "Llama2Tokenizer": pieces,
        "Llama3Tokenizer": f"--tokenizer-model {folder}/ranks",
        "QwenTokenizer": f"--tokenizer-model {folder}/ranks",
        "DeepSeekV2Tokenizer": f"--tokenizer-model {bpe}",
    }
    return lambda kind: f"--tokenizer-type {kind} {files[kind]}"


@pytest.mark.parametrize("kind", [kind for kind in TEXT_TYPES if kind not in DOWNLOADED])
def test_the_files_are_upstreams_to_the_byte(kind, flags_of, tmp_path):
    texts = ["1 2 3", "499"] if kind == "NullTokenizer" else [*TEXTS, "", *UNSEEN, f"a{END}b</s>"]
    theirs = build_tokenizer(tokenizer_config(flags_of(kind)))
    builder = IndexedDatasetBuilder(
        f"{tmp_path}/theirs.bin", DType.optimal_dtype(theirs.vocab_size)
    )
    for text in texts:
        ids = [*ids, theirs.eod] if (ids := list(theirs.tokenize(text))) else []
        builder.add_document(ids, [len(ids)] if ids else [])
    builder.finalize(f"{tmp_path}/theirs.idx")
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    ours = preprocess(path, tmp_path / "ours", flags_of(kind), "--append-eod --workers 2")
    assert stored(ours) == stored(tmp_path / "theirs")


@pytest.mark.parametrize("kind", DOWNLOADED)
def test_vocabulary_files_need_no_download(kind, flags_of, folder, source, tmp_path):
    if kind == "GPT2BPETokenizer":
        library = ByteLevelBPETokenizer(f"{folder}/vocab.json", f"{folder}/merges.txt")
        expected = [library.encode(text).ids for text in TEXTS]
    else:
        library = BertTokenizer(f"{folder}/vocab.txt", do_lower_case="Lower" in kind)
        expected = library(TEXTS).input_ids
    assert sequences_in(preprocess(source, tmp_path / "out", flags_of(kind))) == expected


@pytest.mark.parametrize("kind", [k for k in TEXT_TYPES + MAKERS if k != "NullTokenizer"])
def test_training_and_inspect_know_what_preprocessing_used(
    kind, flags_of, source, tmp_path, capsys
):
    made = preprocess(source, tmp_path / "out", flags_of(kind), "--workers 1")
    findings = check(f"{TINY} --device cpu --data-path {made} {flags_of(kind)}".split())
    assert findings.errors == []
    main(["inspect", made, "--samples", "60"])
    by_the_record = capsys.readouterr().out
    assert "fox" in by_the_record
    # The record is decoded without Megatron where that can be done, and flags never are.
    main(["inspect", made, "--samples", "60", *flags_of(kind).split()])
    assert by_the_record.endswith(capsys.readouterr().out)
    files = Corpus(made).metadata.tokenizer_files
    quick = quick_decoder(kind, files)
    if not kind.startswith(("Bert", "Tik")):
        assert quick and not has_other_tokenizer(Corpus(made), quick)


def test_llama3(flags_of):
    tokenizer, first = load(flags_of("Llama3Tokenizer")), len(RANKED)
    assert (tokenizer.vocab_size, tokenizer.eod) == (first + 256, first + 1)
    assert tokenizer.special_ids["<|eot_id|>"] == first + 9
    assert tokenizer.tokenize("1234") == [RANKED.index(b"123"), ord("4")]
    assert max(tokenizer.tokenize("<|eot_id|>")) < first
    for text in [*TEXTS, *UNSEEN, "e\u0301", " " * 1_100_000]:
        assert tokenizer.detokenize(tokenizer.tokenize(text)) == text


@pytest.mark.parametrize("form", ["tiktoken", "vocabulary"])
def test_qwen(form, flags_of, folder):
    files = f"--vocab-file {folder}/vocab.json --merge-file {folder}/merges.txt"
    tokenizer = load(
        flags_of("QwenTokenizer")
        if form == "tiktoken"
        else f"--tokenizer-type QwenTokenizer {files}"
    )
    assert len(tokenizer.tokenize("1234")) == 4
    special = [tokenizer.eod, tokenizer.special_ids["<|im_end|>"]]
    assert tokenizer.tokenize(f"{END}<|im_end|>") == special and special[1] < tokenizer.vocab_size
    for text in [*TEXTS, *UNSEEN, "e\u0301"]:
        assert tokenizer.detokenize(tokenizer.tokenize(text)) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("kind", MAKERS)
def test_each_maker_takes_a_tokenizer_json(kind, bpe):
    library = Tokenizer.from_file(str(bpe / "tokenizer.json"))
    for path in (bpe, bpe / "tokenizer.json"):
        tokenizer = load(f"--tokenizer-type {kind} --tokenizer-model {path}")
        assert encoder_of(tokenizer)(TEXTS) == [library.encode(text).ids for text in TEXTS]
        assert tokenizer.eod == library.token_to_id(END)


def test_deepseek_follows_its_settings_and_runs_no_code(bpe, tmp_path):
    settings = {"add_bos_token": True, "bos_token": {"content": END}, "eos_token": {"content": "!"}}
    code = {"AutoTokenizer": ["custom.Custom", None]}
    folder = write_variant(bpe, tmp_path / "deepseek", auto_map=code, **settings)
    (folder / "custom.py").write_text("raise SystemExit('the code ran')")
    tokenizer = load(f"--tokenizer-type DeepSeekV2Tokenizer --tokenizer-model {folder}")
    plain = load(hugging_face(bpe))
    assert tokenizer.tokenize(TEXTS[0]) == [plain.eod, *plain.tokenize(TEXTS[0])]
    assert [tokenizer.eod] == plain.tokenize("!")


def test_deepseek_can_add_its_eos(bpe, tmp_path):
    folder = write_variant(bpe, tmp_path / "deepseek", add_eos_token=True, eos_token=END)
    tokenizer = load(f"--tokenizer-type DeepSeekV2Tokenizer --tokenizer-model {folder}")
    plain = load(hugging_face(bpe))
    assert tokenizer.tokenize(TEXTS[0]) == [*plain.tokenize(TEXTS[0]), plain.eod]


def test_qwen_takes_added_tokens_from_its_settings(bpe, tmp_path):
    Tokenizer.from_file(str(bpe / "tokenizer.json")).model.save(str(tmp_path))
    flags = f"--tokenizer-type QwenTokenizer --tokenizer-model {tmp_path}"
    size = load(flags).vocab_size
    settings = {"added_tokens_decoder": {size: {"content": "<tool_call>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load(flags).tokenize("<tool_call>") == [size]


def test_the_end_of_a_document_is_the_token_that_was_named(sentencepiece_model, tmp_path):
    flags = f"--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {sentencepiece_model}"
    assert registry.build_tokenizer(tokenizer_config(flags), "</s>").eod == 2
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nend\n")
    config = tokenizer_config(
        f"--tokenizer-type BertWordPieceCase --vocab-file {tmp_path}/vocab.txt"
    )
    assert registry.build_tokenizer(config, "end").eod == 5
    with pytest.raises(UsageError, match="not one token"):
        registry.build_tokenizer(config, "EOD")


def test_a_vocabulary_that_falls_short_is_noted(source, tmp_path, capsys):
    main(f"train-tokenizer --input {source} --output {tmp_path} --vocab-size 32000".split())
    assert "yields only" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [*MAKERS, "GPTSentencePieceTokenizer", "TikTokenizer"])
def test_a_file_that_is_no_tokenizer(kind, tmp_path):
    (tmp_path / "pointer.json").write_text("version 1\noid sha256:00\nsize 2183982\n")
    for name, message in [("pointer.json", "cannot load"), ("absent", "no such file")]:
        with pytest.raises(UsageError, match=message):
            load(f"--tokenizer-type {kind} --tokenizer-model {tmp_path / name}")


@pytest.mark.parametrize("model", ["bpe", "sentencepiece"])
def test_a_trained_tokenizer_learns_and_loses_nothing(model, source, tmp_path, capsys, refusal):
    command = f"train-tokenizer --input {source} --output {tmp_path} --model-type {model}"
    main(f"{command} --vocab-size 400".split())
    tokenizer = load(capsys.readouterr().out.split("Use it with:")[1])
    assert tokenizer.vocab_size == 400 and tokenizer.eod is not None
    assert sum(map(len, encoder_of(tokenizer)(TEXTS))) < len("".join(TEXTS).encode()) * 0.7
    for text in TEXTS + UNSEEN:
        assert tokenizer.detokenize(tokenizer.tokenize(text)) == text

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "--overwrite" in refusal(command)
    assert "at least 260" in refusal(f"{command} --overwrite --vocab-size 100")
    main(f"{command} --vocab-size 400 --overwrite".split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_vocabulary_too_small_for_the_corpus(source, tmp_path, refusal):
    flags = f"--input {source} --output {tmp_path} --model-type sentencepiece --vocab-size 260"
    assert "too small" in refusal(f"train-tokenizer {flags}")


def test_the_sample_limits_what_a_tokenizer_is_trained_on(source, tmp_path, capsys):
    def documents(flags):
        main(f"train-tokenizer --input {source} --output {tmp_path} --overwrite {flags}".split())
        return int(capsys.readouterr().out.split()[2].replace(",", ""))

    assert 0 < documents("--sample-mb 0.001") < documents("") == len(TEXTS)
