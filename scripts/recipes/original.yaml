# The original implementation's networks and recipe. Add --backbone with its pretrained ResNet's checkpoint
# to use its stem too.
recipe: cnaps
