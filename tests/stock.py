"""Small random models in the layouts that Hugging Face publishes, made and run by transformers itself."""

import io
import json

import sentencepiece
import torch
import transformers


def unigram(lines, **ids):
    written = io.BytesIO()
    options = {"vocab_size": 120, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=written, **options, **ids)
    return written.getvalue()


def shaken(model):
    """So that no zero bias or unit gain can hide a fault."""
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if "embed_positions" not in name:
                value += 0.1 * torch.randn_like(value)
    return model


def save_marian(folder, pairs, **changes):
    """As OPUS-MT: two SentencePiece models, and one vocab.json that starts with </s>, ends with <pad>, and has gaps."""
    folder.mkdir(parents=True)
    pieces = []
    for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
        (folder / f"{side}.spm").write_bytes(proto := unigram(lines))
        model = sentencepiece.SentencePieceProcessor(model_proto=proto)
        pieces += model.id_to_piece(list(range(3, len(model))))
    listed = ["</s>", "<unk>", ">>zh<<", ">>ja<<", *sorted(set(pieces) - {"▁ten"}), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(listed)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    transformers.MarianTokenizer(*files).save_pretrained(folder)
    each = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    settings = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in each.items()}
    settings |= dict.fromkeys(["pad_token_id", "decoder_start_token_id"], len(listed) - 1)
    settings |= {"d_model": 32, "activation_function": "swish", "scale_embedding": True, "max_position_embeddings": 512}
    torch.manual_seed(0)
    config = transformers.MarianConfig(vocab_size=len(listed), **settings | changes)
    shaken(transformers.MarianMTModel(config)).save_pretrained(folder)
    return folder


def save_t5(folder, pairs, untied=False, **changes):
    """With 100 sentinels and some unused rows after the SentencePiece model's."""
    folder.mkdir(parents=True)
    proto = unigram([text for pair in pairs for text in pair], pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    (folder / "spiece.model").write_bytes(proto)
    transformers.T5Tokenizer.from_pretrained(folder).save_pretrained(folder)
    size = len(sentencepiece.SentencePieceProcessor(model_proto=proto)) + 105
    settings = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_heads": 3, "num_layers": 2, "decoder_start_token_id": 0}
    settings |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=size, tie_word_embeddings=not untied, **settings | changes)
    model = shaken(transformers.T5ForConditionalGeneration(config))
    if untied:
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.shared.weight))
    model.save_pretrained(folder)
    return folder


def open_stock(folder):
    return transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder
    )


@torch.no_grad()
def stock_scores(folder, sources, targets):
    """As `Translator.score`, from text."""
    tokenizer, model = open_stock(folder)
    batch = tokenizer(list(sources), text_target=list(targets), padding=True, return_tensors="pt")
    labels = batch.pop("labels")
    start = torch.full_like(labels[:, :1], model.generation_config.decoder_start_token_id)
    logits = model(**batch, decoder_input_ids=torch.cat([start, labels[:, :-1]], 1)).logits
    chosen = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    return (chosen * (labels != tokenizer.pad_token_id)).sum(1).tolist()
