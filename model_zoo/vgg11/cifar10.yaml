format: 1
name: vgg11
description: SF-CNN paper, Table 1
architecture: vgg11
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 12 PFLOP, by estimate 8.5 hours on two cores
