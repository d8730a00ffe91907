"""Runs in the peers' own environment: python hugging_face_worker.py TASK FOLDER OPTIONS"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

PAD, BOS, EOS = 0, 1, 2
CUDA = torch.cuda.is_available()
COMMON = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "forced_eos_token_id": EOS}
COMMON |= {"decoder_start_token_id": BOS, "scale_embedding": True, "activation_function": "relu"}
FOLDER = Path(sys.argv[2])
PIECES = (FOLDER / "vocab").read_bytes().decode().split("\n")[:-1]


def read(path):
    ids = {piece: index for index, piece in enumerate(PIECES)}
    return [
        [*(ids[piece] for piece in line.split(" ") if piece), EOS]
        for line in Path(path).read_bytes().decode().split("\n")[:-1]
    ]


def padded(sentences, value=PAD):
    return pad_sequence([torch.tensor(each) for each in sentences], batch_first=True, padding_value=value)


def collate(pairs):
    source, labels = padded([each["input_ids"] for each in pairs]), padded([each["labels"] for each in pairs], -100)
    inputs = padded([[BOS, *each["labels"][:-1]] for each in pairs])
    return {"input_ids": source, "attention_mask": source != PAD, "decoder_input_ids": inputs, "labels": labels}


class CountingTrainer(transformers.Seq2SeqTrainer):
    def training_step(self, model, inputs, *rest):
        """Reports the update before, which has ended by now."""
        if self.state.global_step:
            print("update", self.state.global_step, self.tokens, flush=True)
        self.tokens = int((inputs["labels"] >= 0).sum())
        return super().training_step(model, inputs, *rest)

    def _get_train_sampler(self, *_):
        """Its own grouping goes from the longest batch to the shortest, which a short timing would misjudge."""
        order, size = list(super()._get_train_sampler()), self.args.train_batch_size
        batches = [order[start : start + size] for start in range(0, len(order) - size, size)]
        return [row for index in torch.randperm(len(batches)) for row in batches[index]]


def train(shape, files, batch_tokens):
    pairs = [
        {"input_ids": a, "labels": b} for a, b in zip(*map(read, files), strict=True) if max(len(a), len(b)) <= 256
    ]
    model = transformers.MarianMTModel(
        transformers.MarianConfig(**shape, **COMMON, dropout=0.1, activation_dropout=0.1)
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        str(FOLDER),
        per_device_train_batch_size=round(batch_tokens * len(pairs) / sum(len(each["labels"]) for each in pairs)),
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=not CUDA,
        label_smoothing_factor=0.1,
        max_steps=10**6,
        disable_tqdm=True,
        report_to=[],
    )
    CountingTrainer(model, arguments, collate, pairs).train()


def convert(shape):
    from ctranslate2.converters.transformers import PegasusLoader

    model = transformers.PegasusForConditionalGeneration(transformers.PegasusConfig(**shape, **COMMON)).eval()
    assert not model.load_state_dict(load_file(FOLDER / "ours.safetensors"), strict=False).unexpected_keys
    model.save_pretrained(FOLDER / "transformers")
    model.config.normalize_before, model.config.normalize_embedding = True, False
    spec = PegasusLoader().get_model_spec(model)
    spec.register_source_vocabulary(PIECES)
    spec.register_target_vocabulary(PIECES)
    spec.validate()
    spec.optimize()
    (FOLDER / "ctranslate2").mkdir(exist_ok=True)
    spec.save(str(FOLDER / "ctranslate2"))


def generate(source, batch_tokens=1024):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FOLDER / "transformers").to("cuda" if CUDA else "cpu")
    sources, found, began = read(source), {}, time.perf_counter()
    left = sorted(range(len(sources)), key=lambda row: -len(sources[row]))
    while left:
        size = max(1, batch_tokens // len(sources[left[0]]))
        rows, left = left[:size], left[size:]
        ids = padded([sources[row] for row in rows]).to(model.device)
        limit = 2 * ids.shape[1] + 10
        outputs = model.generate(ids, attention_mask=ids != PAD, num_beams=5, early_stopping=True, max_new_tokens=limit)
        found |= {
            row: " ".join(PIECES[each] for each in ids if each > EOS)
            for row, ids in zip(rows, outputs.tolist(), strict=True)
        }
    print(json.dumps([[found[row] for row in range(len(sources))], time.perf_counter() - began]))


def ctranslate2(source):
    from ctranslate2 import Translator

    translator = Translator(str(FOLDER / "ctranslate2"), "auto", intra_threads=torch.get_num_threads())
    sources, began = [[PIECES[each] for each in ids] for ids in read(source)], time.perf_counter()
    results = translator.translate_batch(sources, beam_size=5, max_batch_size=1024, batch_type="tokens")
    print(json.dumps([[" ".join(each.hypotheses[0]) for each in results], time.perf_counter() - began]))


if __name__ == "__main__":
    {task.__name__: task for task in (train, convert, generate, ctranslate2)}[sys.argv[1]](**json.loads(sys.argv[3]))
