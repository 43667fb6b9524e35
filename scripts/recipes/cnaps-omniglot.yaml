# CNAPs with FiLM on Meta-Dataset's Omniglot, in a run that a laptop can finish.
#
#   cnaps train --config scripts/recipes/cnaps-omniglot.yaml --benchmark meta-dataset/omniglot --root raw --out runs/film
#
# The paper's other variants are --generator none, which keeps the taps, and --adaptation film-ar.
way: [10, 16]
shot: [1, 2]
query: 2
steps: 700
learning_rate: 0.001
gate_learning_rate: 0.02
new_domains: 0
fallback: false
valid_tasks: 10
validate_every: 350
calibration: global
workers: 0
