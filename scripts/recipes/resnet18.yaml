# The shipped model resnet18. docs/models.md has the command and the data.
recipe: transfer
backbone: timm/resnet18.a1_in1k
gate_learning_rate: 0.004
checkpoint_every: 100
workers: 0
