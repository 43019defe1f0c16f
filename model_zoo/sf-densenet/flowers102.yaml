format: 1
name: sf-densenet
description: SF-CNN paper, Table 1
architecture: sf-densenet
dataset: flowers102
split: 80/10/10
size: [320, 320]
channels: 3
classes: 102
recipe: {base: sf-paper}
seed: 0
cost: 1.1 PFLOP, by estimate 44 minutes on two cores
