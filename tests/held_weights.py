"""Run under a launcher: prints the share of the weights that rank 0 holds under ZeRO-3."""

import json
from contextlib import ExitStack

from support import make_batch

from seqloom.batch import round_tokens
from seqloom.config import load_config
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.model.transformer import Transformer
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine, resolve_hardware

shares = {}


def share(model):
    held = sum(parameter.numel() + parameter.ds_tensor.numel() for parameter in model.parameters())
    return held / sum(parameter.ds_numel for parameter in model.parameters())


class Watched(Engine):
    def _build_objective(self):
        objective = super()._build_objective()
        shares["built"] = share(objective)
        return objective


config = load_config("tiny", ["hardware.strategy=zero3", "model.d_model=512", "model.d_ff=512"])
ranks = Ranks(config.hardware)
with ranks.together(), ExitStack() as exit_stack:
    engine = Watched(
        ranks, config, resolve_hardware(config, ranks), lambda _: Transformer(config.model, 1000, 64), exit_stack
    )
    engine.step(1, Update({0: make_batch([[5, 2]], [[6, 2]], round_tokens)}, 6, 6, Position()), 1e-3)
    shares["trained"] = share(engine.model)
    ranks.on_main(lambda: print(json.dumps(shares)))
