format: 1
name: vgg11
description: SF-CNN paper, Table 1
architecture: vgg11
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 19 PFLOP, by estimate 13 hours on two cores
