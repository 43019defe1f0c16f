format: 1
name: sf-vgg11
description: SF-CNN paper, Table 1
architecture: sf-vgg11
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 4.5 PFLOP, by estimate 3.2 hours on two cores
