"""`--predict-with-generate`: ROUGE on generated answers, at each validation."""

import statistics

import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_tensorboard_writer, get_tokenizer

from megatron_ext.arguments.command import Command
from megatron_ext.features.sft.rouge import rouge
from megatron_ext.features.sft.samples import sft_samples
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions


class AnswerScores(Callback):
    """Every rank answers the same rows, since the others may need its heads or experts."""

    def __init__(self, command: Command) -> None:
        self.command = command

    def on_eval_end(self, context: CallbackContext) -> None:
        args, tokenizer = self.command.args, get_tokenizer()
        gpt = unwrap_model(context.model[0])
        lengths = args.max_position_embeddings, args.seq_length
        model = LanguageModel(gpt, tokenizer, tokenizer.vocab_size, *lengths)
        generate = Generator(model, DecodingOptions(max_new_tokens=args.predict_max_new_tokens))
        examples = sft_samples(self.command)[1].examples[: args.predict_samples]
        prompts, answers = zip(*(each.last_exchange() for each in examples), strict=True)
        was_training, scores, size = gpt.training, [], 16
        gpt.eval()
        for first in range(0, len(prompts), size):
            batch = slice(first, first + size)
            for (found,), answer in zip(generate(prompts[batch]), answers[batch], strict=True):
                texts = (_text(model, tokens, generate.ends) for tokens in (found.tokens, answer))
                scores.append(rouge(*texts))
        gpt.train(was_training)

        means = {name: statistics.fmean(each[name] for each in scores) for name in scores[0]}
        context.total_loss_dict.update(means)
        if dist.get_rank() == dist.get_world_size() - 1:
            listed = " | ".join(f"{name}: {value:.4f}" for name, value in means.items())
            print(f" generated answers to {len(scores)} rows | {listed} |", flush=True)
            for name, value in means.items() if (writer := get_tensorboard_writer()) else ():
                writer.add_scalar(f"{name} validation", value, context.train_state.iteration)


def _text(model: LanguageModel, tokens: list[int], ends: list[int]) -> str:
    return model.tokenizer.detokenize(
        [t for t in tokens if t not in ends], skip_special_tokens=True
    )
