"""Decoding: a stepwise decoder `state` with its `kv_cache`, and the `search` that drives it by `beam` or `sampling`."""
