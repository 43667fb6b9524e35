# The shipped model siglip-base. docs/models.md has the command and the data.
recipe: transfer
backbone: google/siglip-base-patch16-224
head: gp
generator: none
checkpoint_every: 100
workers: 0
