# Meta-Dataset's Omniglot, in a run that a laptop can finish. docs/benchmarks.md has the variants.
#
#   cnaps train --config scripts/recipes/cnaps-omniglot.yaml --benchmark meta-dataset/omniglot --root raw --out runs/film
#
# With --recipe cnaps, cnaps-ar or cnaps-tasknorm, it trains the published networks under these settings.
way: [10, 16]
shot: [1, 2]
query: 2
steps: 1000
tasks_per_step: 1
learning_rate: 0.001
gate_learning_rate: 0.02
scalar_learning_rate: 0.01
schedule: one-cycle
clip: 2
loss: mean
penalty: 0
resplits: 6
new_domains: 0
fallback: false
valid_tasks: 20
validate_every: 1000
checkpoint_every: 250
calibration: global
workers: 0
