# wandb sweep --project PROJECT configs/wandb/sweep.yaml, then the `wandb agent` command that it prints.
# run.yaml is your config. Any key can be a parameter, and each trial gets a folder of its own under `out`.
program: run.yaml
command: [seqloom, train, "${program}", "${args_no_hyphens}"]
method: bayes
metric: {name: valid/bleu, goal: maximize}
parameters:
  train.lr: {distribution: log_uniform_values, min: 0.003, max: 0.03}
  model.dropout: {values: [0.1, 0.2, 0.3]}
