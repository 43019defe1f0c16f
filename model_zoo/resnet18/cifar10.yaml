format: 1
name: resnet18
description: SF-CNN paper, Table 1
architecture: resnet18
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 2.9 PFLOP, by estimate 2 hours on two cores
