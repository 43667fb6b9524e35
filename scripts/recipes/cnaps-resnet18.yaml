# The shipped model cnaps-resnet18: FiLM from z_G on a ResNet-18, and a generated head.
#
#   cnaps train --config scripts/recipes/cnaps-resnet18.yaml --data omniglot quickdraw vgg_flower caltech101 \
#       plankton cifar100 --out runs/cnaps-resnet18
#
# --generator shared gives its control, with one FiLM for all tasks.
taps: false  # so that z_G acts through FiLM alone
fallback: false
new_domains: 0
way: [6, 12]
shot: [1, 2]
query: 2
steps: 3000
learning_rate: 0.001
gate_learning_rate: 0.01
valid_tasks: 60
validate_every: 1500
checkpoint_every: 250
workers: 0
