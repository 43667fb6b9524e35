# The shipped model dinov2-small. docs/models.md has the command and the data.
recipe: transfer
backbone: facebook/dinov2-small+timm/resnet18.a1_in1k+colour
head: gp
image_size: 224
image_sizes: [112]  # for FiLM alone, at a quarter of the work
steps: 2200
gate_learning_rate: 0.004
checkpoint_every: 100
workers: 0
