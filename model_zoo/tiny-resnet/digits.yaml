format: 1
name: tiny-resnet
description: A ResNet for the demonstration of transfer-matrix
architecture: wrn-10-1
dataset: digits
size: [16, 16]
channels: 1
classes: 10
recipe: {base: digits, image_size: 16, channels: 1, validation_steps: 1, epochs: 5, lr: 0.02}
seed: 0
cost: about 3 s on one core
on_first_use: true
