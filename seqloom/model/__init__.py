"""The Transformer on packed tokens. Start reading at `transformer.py`. It knows nothing of ranks or files."""
