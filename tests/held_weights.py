"""Run under a launcher: prints the share of the weights that rank 0 holds under ZeRO-3."""

import json
from contextlib import ExitStack

from seqloom.batch import Batch, round_tokens
from seqloom.config import load_config
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.model.transformer import Transformer
from seqloom.trainer.engine import Engine, Ranks, resolve_hardware

shares = {}


def share(model):
    held = sum(parameter.numel() + parameter.ds_tensor.numel() for parameter in model.parameters())
    return held / sum(parameter.ds_numel for parameter in model.parameters())


class Watched(Engine):
    def _build(self):
        objective = super()._build()
        shares["built"] = share(objective)
        return objective


config = load_config("tiny", ["hardware.strategy=zero3", "model.d_model=512", "model.d_ff=512"])
ranks = Ranks(config.hardware)
with ranks.together(), ExitStack() as until_done:
    engine = Watched(
        ranks, config, resolve_hardware(config, ranks), lambda model, _: Transformer(model, 1000, 64), until_done
    )
    engine.step(1, Update({0: Batch.from_lists([[5, 2]], [[6, 2]], round_tokens)}, 6, 6, Position()))
    shares["trained"] = share(engine.model)
    ranks.on_main(lambda: print(json.dumps(shares)))
