"""From files to micro-batches: sources -> survey -> tokenizers -> encode -> store or stream -> plan -> loader."""
