format: 1
name: cifar-resnet18-at-fsr
description: FSR paper, Table 1
architecture: cifar-resnet18
dataset: cifar10
size: [32, 32]
channels: 3
classes: 10
recipe: {base: pgd-at, fsr: 0.01}
seed: 0
cost: 250 PFLOP, by estimate 7.2 days on two cores
