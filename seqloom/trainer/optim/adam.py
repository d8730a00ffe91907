"""AdamW, through torch's fused kernel."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor
from torch.optim.adamw import adamw

from seqloom.device import backend_of
from seqloom.trainer.optim.base import OptimizerSetup, Shard, UpdateRule
from seqloom.utils.private import foreach_div


class Adam(UpdateRule):
    state_names = "exp_avg", "exp_avg_sq"

    def __init__(self, shards: Sequence[Shard], setup: OptimizerSetup) -> None:
        super().__init__(shards, setup)
        # A count lags the update number after a skipped update or a change of optimizer.
        self.step_counts = {shard.name: shard.weight.new_zeros(()) for shard in shards}

    def step(self, shards: Sequence[Shard], lr: Tensor, divisor: Tensor, is_finite: Tensor) -> None:
        config = self.setup.config
        grad_scale = None
        found_inf = None
        if backend_of(divisor.device).fused_adam_unscales:
            grad_scale = divisor
            found_inf = (~is_finite).float()
        elif is_finite:
            foreach_div([shard.grad for shard in shards], divisor)
        else:
            return

        by_weight_decay = defaultdict(list)
        for shard in shards:
            by_weight_decay[config.weight_decay if len(shard.shape) > 1 else 0.0].append(shard)
        for weight_decay, group in by_weight_decay.items():
            adamw(
                params=[shard.weight for shard in group],
                grads=[shard.grad for shard in group],
                exp_avgs=[self.state[shard]["exp_avg"] for shard in group],
                exp_avg_sqs=[self.state[shard]["exp_avg_sq"] for shard in group],
                max_exp_avg_sqs=[],
                state_steps=[self.step_counts[shard.name] for shard in group],
                beta1=config.betas[0],
                beta2=config.betas[1],
                eps=config.eps,
                lr=lr,
                weight_decay=weight_decay,
                fused=True,
                amsgrad=False,
                maximize=False,
                grad_scale=grad_scale,
                found_inf=found_inf,
            )
