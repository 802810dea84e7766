"""A tiny Llama whose tokenizer adds a BOS and has a chat template, and lm-eval tasks for it."""

import json
from unittest import mock

import tokenizers
import torch
import transformers

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "his", "dog", "lay", "by", "one", "log"]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a: {% endif %}"
)
POSITIONS = 96

_TASKS = {
    "choice": """
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: options
doc_to_target: label
metric_list: [{metric: acc}, {metric: acc_norm}, {metric: brier_score}]
""",
    "last_word": """
output_type: loglikelihood
doc_to_text: "{{question}}"
doc_to_target: " {{options[label]}}"
metric_list: [{metric: perplexity}, {metric: acc}]
""",
    "rolling": """
output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_text: ""
doc_to_target: "{{question * 9}}"
metric_list: [{metric: bits_per_byte}]
""",
    "writing": """
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{options[label]}}"
generation_kwargs: {until: ["at", "\\n"], max_gen_toks: 12, do_sample: false}
process_results: !function checksum.of
metric_list: [{metric: checksum, aggregation: mean, higher_is_better: true}]
""",
}
TASKS = list(_TASKS)
# Any difference in a generated text changes this score.
_CHECKSUM = """
import zlib

def of(doc, results):
    return {"checksum": 1 + zlib.crc32(results[0].encode()) / 2**32}
"""


def save_chat_model(folder):
    bpe = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "</s>", "<turn>"]
    bpe.train_from_iterator(
        [" ".join(WORDS)] * 2, 290, special_tokens=specials, show_progress=False
    )
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_tasks(folder):
    rows = [
        {
            "question": " ".join(WORDS[first : first + 2 + first % 5]),
            "options": [WORDS[first - 1], " ".join(WORDS[-2:]), "é" + WORDS[first]],
            "label": first % 3,
        }
        for first in range(7)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "checksum.py").write_text(_CHECKSUM)
    data = {"data_files": {"test": f"{folder}/rows.jsonl"}, "cache_dir": f"{folder}/cache"}
    for name, body in _TASKS.items():
        head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(data)}"
        (folder / f"{name}.yaml").write_text(f"{head}\ntest_split: test{body}")
    return folder


def scores_by_lm_eval(folder, model, model_args, **settings):
    """Through its own entry point, under our names."""
    from lm_eval import evaluator
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    with mock.patch.object(evaluator, "add_env_info"):  # It lists every package, for seconds.
        results = evaluator.simple_evaluate(
            model, model_args, TASKS, task_manager=manager, bootstrap_iters=0, **settings
        )
    return {
        f"{task}/{key.removesuffix(',none')}": value
        for task, figures in results["results"].items()
        for key, value in figures.items()
        if key.endswith(",none") and "stderr" not in key
    }
