format: 1
name: sf-resnet18-free
description: SF-CNN paper, Table 8
architecture: sf-resnet18
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper, method: free, eps: 0.03, epochs: 10}
seed: 0
cost: 5.9 PFLOP, by estimate 4.1 hours on two cores
