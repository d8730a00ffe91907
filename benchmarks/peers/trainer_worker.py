"""Runs in the peers' own environment: python trainer_worker.py JOB

JOB is a file of `torch.save` that names a model and holds its examples, tokenized already.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100


def collate(shifted, examples):
    batch = {}
    for key, first in examples[0].items():
        values = [torch.as_tensor(each[key]) for each in examples]
        padding = IGNORED if key == "labels" else 0
        batch[key] = pad_sequence(values, True, padding) if isinstance(first, list) else torch.stack(values)
    labels = batch["labels"][:, 1:] if shifted else batch["labels"]
    return batch | {"tokens": int((labels != IGNORED).sum())}  # counted here, where it waits for no GPU


class Counting:
    every, tokens, reported = 1, 0, 0

    def training_step(self, model, inputs, *rest):
        """Reports the updates before, which have ended by now."""
        if self.state.global_step == self.reported + self.every:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            print("update", self.state.global_step, self.tokens, flush=True)
            self.tokens, self.reported = 0, self.state.global_step
        self.tokens += inputs.pop("tokens")
        return super().training_step(model, inputs, *rest)

    def _get_train_sampler(self, *_):
        """Its own grouping goes from the longest batch to the shortest, which a short timing would misjudge."""
        order, size = list(super()._get_train_sampler()), self.args.train_batch_size
        batches = [order[start : start + size] for start in range(0, len(order) - size, size)]
        return [row for index in torch.randperm(len(batches)) for row in batches[index]]


def train(kind, settings, examples, batch_size, smoothing, bf16, every=1, **options):
    """`settings` are those of a new model, or a pretrained one's name."""
    os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "true"  # or it would compile for the first shape, and then again
    kind = getattr(transformers, kind)
    model = kind.from_pretrained(settings) if isinstance(settings, str) else kind(kind.config_class(**settings))
    form = "Seq2Seq" * model.config.is_encoder_decoder
    arguments = getattr(transformers, f"{form}TrainingArguments")(
        str(Path(sys.argv[1]).parent),
        per_device_train_batch_size=batch_size,
        train_sampling_strategy="group_by_length" if "input_ids" in examples[0] else "random",
        optim="adamw_torch_fused",
        bf16=bf16,
        use_cpu=not torch.cuda.is_available(),
        label_smoothing_factor=smoothing,
        remove_unused_columns=False,
        max_steps=10**6,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        logging_nan_inf_filter=False,
        dataloader_num_workers=4 * torch.cuda.is_available(),
        **options,
    )
    model.config.use_cache = False
    type("Trainer", (Counting, getattr(transformers, f"{form}Trainer")), {"every": every})(
        model, arguments, partial(collate, "CausalLM" in kind.__name__), examples
    ).train()


if __name__ == "__main__":
    train(**torch.load(sys.argv[1]))
