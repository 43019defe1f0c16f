# A few seconds of standard training, for the zoo's entries on the digits.
method: standard
epochs: 3
batch_size: 64
shift: 0
optimizer: adam
lr: 0.001
schedule: linear
warmup: 0.2
eps: 0.01
