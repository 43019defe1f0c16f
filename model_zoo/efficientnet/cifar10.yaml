format: 1
name: efficientnet
description: SF-CNN paper, Table 1
architecture: efficientnet
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 8.6 PFLOP, by estimate 6 hours on two cores
