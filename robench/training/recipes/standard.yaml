# Standard training, with no defence. Adam, because it also suits the networks that have no batch norm.
method: standard
epochs: 30
batch_size: 128
optimizer: adam
lr: 0.001
weight_decay: 0.05
schedule: linear
warmup: 0.1
adapt: true # to a short run
