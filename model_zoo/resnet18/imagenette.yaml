format: 1
name: resnet18
description: SF-CNN paper, Table 1
architecture: resnet18
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 4.6 PFLOP, by estimate 3.2 hours on two cores
