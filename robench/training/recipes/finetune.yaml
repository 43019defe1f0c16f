# Adversarial fine-tuning of a pretrained network: 2-step PGD and Adam. The default with --from.
method: pgd
steps: 2 # each of eps
eps: 4/255
eps_warmup: 0.2
epochs: 10
batch_size: 64
shift: 0.0625
optimizer: adam # with no lr, --from chooses one from the size of the weights
weight_decay: 0.01
schedule: linear
warmup: 0.1
validation_samples: 256
validation_steps: 5
adapt: true # to the network, and to a short run
