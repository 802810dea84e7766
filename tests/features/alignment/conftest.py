import pytest
import torch
import transformers

from megatron_ext.cli import main
from tests.convert.tiny_models import save_model, save_tokenizer
from tests.features.alignment.tiny import PAIRS, PROMPTS, write_rows

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|> {% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A model and a reward model, each for transformers and as a checkpoint, and rows."""
    root = tmp_path_factory.mktemp("alignment")
    source = save_model("llama3-tied", root / "source")
    tokenizer = save_tokenizer(source)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = TEMPLATE
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    torch.nn.init.normal_(judge.score.weight, std=0.2)
    judge.save_pretrained(root / "judge.hf")
    for folder, checkpoint in ((source, "base"), (root / "judge.hf", "judge")):
        tokenizer.save_pretrained(folder)
        main(["import-hf", str(folder), str(root / checkpoint)])
    write_rows(root / "pairs.jsonl", PAIRS)
    write_rows(root / "prompts.jsonl", PROMPTS)
    return root
