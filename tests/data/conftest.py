import pytest

from megatron_ext.cli import main
from tests.data.samples import hugging_face, preprocess, write_jsonl


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("text") / "corpus.jsonl")


@pytest.fixture(scope="session")
def bpe(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe")
    main(f"train-tokenizer --input {source} --output {folder} --vocab-size 330".split())
    return folder


@pytest.fixture(scope="session")
def sentencepiece_model(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    flags = f"--input {source} --output {folder} --vocab-size 400 --model-type sentencepiece"
    main(["train-tokenizer", *flags.split()])
    return folder / "tokenizer.model"


@pytest.fixture(scope="session")
def flags(bpe):
    return f"{hugging_face(bpe)} --append-eod --workers 1"


@pytest.fixture(scope="session")
def clean(source, flags, tmp_path_factory):
    return preprocess(source, tmp_path_factory.mktemp("clean") / "clean", flags)
