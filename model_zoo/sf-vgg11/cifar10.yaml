format: 1
name: sf-vgg11
description: SF-CNN paper, Table 1
architecture: sf-vgg11
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 3 PFLOP, by estimate 2.1 hours on two cores
