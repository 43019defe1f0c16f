# Standard training in four epochs, as used for the zoo's sf-resnet18 on CIFAR-10.
method: standard
epochs: 4
batch_size: 400
shift: 0.0625
optimizer: muon
lr: 0.02
momentum: 0.85
weight_decay: 0.03
schedule: linear
warmup: 0.05
eps: 0.01
store_as: float16
adapt: [batch_size] # to a small data set
