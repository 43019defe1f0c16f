format: 1
name: resnet18
description: SF-CNN paper, Table 1
architecture: resnet18
dataset: flowers102
split: 80/10/10
size: [320, 320]
channels: 3
classes: 102
recipe: {base: sf-paper}
seed: 0
cost: 4.4 PFLOP, by estimate 3 hours on two cores
