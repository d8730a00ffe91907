"""From text to micro-batches: sources -> tokenizer -> store -> plan -> loader."""
