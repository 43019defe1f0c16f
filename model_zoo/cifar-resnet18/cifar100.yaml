format: 1
name: cifar-resnet18
description: 'FSR paper, Section 3: no defence'
architecture: cifar-resnet18
dataset: cifar100
size: [32, 32]
channels: 3
classes: 100
recipe: {base: pgd-at, method: standard}
seed: 0
cost: 33 PFLOP, by estimate 23 hours on two cores
