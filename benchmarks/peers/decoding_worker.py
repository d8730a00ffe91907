"""Runs in the peers' own environment: python decoding_worker.py EXPORT SOURCE BEAM BATCH_TOKENS"""

import json
import sys
import time
from pathlib import Path

import torch

BATCH_TOKENS = int(sys.argv[4])


def with_transformers(folder, beam):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )

    def translate(lines):
        sources, found = tokenizer(lines)["input_ids"], {}
        left = sorted(range(len(sources)), key=lambda row: -len(sources[row]))
        while left:
            size = max(1, BATCH_TOKENS // len(sources[left[0]]))
            rows, left = left[:size], left[size:]
            batch = tokenizer.pad({"input_ids": [sources[row] for row in rows]}, return_tensors="pt").to(model.device)
            limit = 2 * batch["input_ids"].shape[1] + 30
            outputs = model.generate(**batch, num_beams=beam, early_stopping=beam > 1, max_length=limit)
            found |= zip(rows, tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True)
        return [found[row] for row in range(len(sources))]

    return translate


def with_ctranslate2(folder, beam):
    from ctranslate2 import Translator
    from sentencepiece import SentencePieceProcessor

    tokenizer = SentencePieceProcessor(f"{folder}/tokenizer.model")
    translator = Translator(folder, "auto", intra_threads=torch.get_num_threads())

    def translate(lines):
        pieces = tokenizer.encode(lines, out_type=str)
        results = translator.translate_batch(pieces, beam_size=beam, max_batch_size=BATCH_TOKENS, batch_type="tokens")
        return [tokenizer.decode(each.hypotheses[0]) for each in results]

    return translate


if __name__ == "__main__":
    folder, lines = sys.argv[1], Path(sys.argv[2]).read_bytes().decode().rstrip("\n").split("\n")
    translate = (with_ctranslate2 if Path(folder, "model.bin").exists() else with_transformers)(
        folder, int(sys.argv[3])
    )
    translate(lines[:8])  # loads the kernels
    print("ready", flush=True)
    time.sleep(1)  # in which the other processes are paused
    began = time.perf_counter()
    print(json.dumps([translate(lines), time.perf_counter() - began]))
