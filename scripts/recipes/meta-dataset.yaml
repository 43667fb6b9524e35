# The default model on the full Meta-Dataset. It has never been run, so its settings are untuned.
#
#   torchrun --nproc-per-node 4 scripts/train.py --config scripts/recipes/meta-dataset.yaml \
#       --data meta-dataset/records --out runs/meta-dataset
variable: true
max_way: 40
max_support: 400
steps: 10000
tasks_per_step: 8
resplits: 2
new_domains: 0.25
valid_tasks: 900
validate_every: 1000
workers: 4
