format: 1
name: tiny-cnn
description: A smooth CNN for the demonstration of transfer-matrix
architecture: small-cnn
dataset: digits
size: [16, 16]
channels: 1
classes: 10
recipe: {base: digits, image_size: 16, channels: 1, validation_steps: 1}
seed: 0
cost: about 4 s on one core
on_first_use: true
