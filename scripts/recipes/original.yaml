# The original implementation's networks and recipe. Add --backbone with its pretrained ResNet's checkpoint
# to use its stem too. With --norm task, it trained for 2500 steps at a rate of 0.001.
head: linear-original
set_encoder: original
generator: original
taps: false
variable: true
max_way: 40
max_support: 400
steps: 6875 # 110,000 tasks
tasks_per_step: 16
learning_rate: 0.0005
gate_learning_rate: 0.0005
scalar_learning_rate: 0.0005
schedule: constant
clip: 0
loss: sum
penalty: 0.001
resplits: 0
new_domains: 0
valid_tasks: 1800
validate_every: 625
calibration: none
