format: 1
name: cifar-resnet18-at
description: FSR paper, Table 2
architecture: cifar-resnet18
dataset: cifar100
size: [32, 32]
channels: 3
classes: 100
recipe: {base: pgd-at}
seed: 0
cost: 250 PFLOP, by estimate 7.2 days on two cores
