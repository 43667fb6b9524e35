# The shipped model resnet18. docs/models.md has the command and the data.
recipe: transfer
backbone: timm/resnet18.a1_in1k
film_share: 0.7
gate_learning_rate: 0.004
checkpoint_every: 100
workers: 0
