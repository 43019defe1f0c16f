format: 1
name: sf-resnet18-paper
description: SF-CNN paper, Table 1
architecture: sf-resnet18
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 1.4 PFLOP, by estimate 58 minutes on two cores
