format: 1
name: sf-resnet18
description: SF-CNN paper, Table 1
architecture: sf-resnet18
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 2.2 PFLOP, by estimate 1.5 hours on two cores
