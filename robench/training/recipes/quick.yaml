# Fast adversarial training: 3-step PGD, the Muon optimiser and weight averaging (EMA).
method: pgd
steps: 3 # each of 2/3 eps
eps: 8/255
eps_warmup: 0.1
epochs: 30
batch_size: 256
shift: 0.125
optimizer: muon
lr: 0.02
momentum: 0.85
weight_decay: 0.05
schedule: linear
warmup: 0.05
ema: 0.995
adapt: true # to a short run
