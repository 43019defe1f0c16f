format: 1
name: sf-resnet18
description: SF-CNN paper, Table 1
architecture: sf-resnet18
dataset: flowers102
split: 80/10/10
size: [320, 320]
channels: 3
classes: 102
recipe: {base: sf-paper}
seed: 0
cost: 2.1 PFLOP, by estimate 89 minutes on two cores
