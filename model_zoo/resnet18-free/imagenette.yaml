format: 1
name: resnet18-free
description: SF-CNN paper, Table 8
architecture: resnet18
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper, method: free, eps: 0.03, epochs: 10}
seed: 0
cost: 12 PFLOP, by estimate 8.5 hours on two cores
