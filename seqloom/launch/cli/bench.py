"""`seqloom bench`."""

import json
from typing import Annotated

from typer import Option

from seqloom.launch.cli.options import AsJson, Config, Overrides


def bench(
    config: Config,
    overrides: Overrides = None,
    seconds: Annotated[float, Option(min=0, help="Time to warm up for, and then to measure for.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Measure training speed and memory. Without a corpus, it uses random tokens."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ())

    from seqloom.trainer.bench import bench

    figures = bench(settings, seconds)
    if figures:
        line = "{tokens_per_s:,.0f} target tokens/s  MFU {mfu:.1%}  peak memory {peak_memory_mb:,.0f} MB"
        print(json.dumps(figures) if as_json else line.format(**figures))
