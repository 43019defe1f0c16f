# N-FGSM (de Jorge et al.): one step of eps from uniform noise of twice eps, with no projection.
method: n-fgsm
noise: 2
epochs: 30
batch_size: 128
optimizer: sgd
lr: 0.2
momentum: 0.9
weight_decay: 0.0005
schedule: linear
warmup: 0.5
eps: 8/255
adapt: true # to a short run
