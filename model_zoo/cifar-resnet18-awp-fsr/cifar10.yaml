format: 1
name: cifar-resnet18-awp-fsr
description: FSR paper, Table 5
architecture: cifar-resnet18
dataset: cifar10
size: [32, 32]
channels: 3
classes: 10
recipe: {base: pgd-at-awp, fsr: 0.01}
seed: 0
cost: 280 PFLOP, by estimate 8.2 days on two cores
