"""The encoder-decoder on packed tokens, its loss and its search. It knows nothing of ranks or files."""
