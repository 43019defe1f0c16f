format: 1
name: tiny-resnet-at
description: The same as tiny-resnet, adversarially trained
architecture: wrn-10-1
dataset: digits
size: [16, 16]
channels: 1
classes: 10
recipe: {base: digits, image_size: 16, channels: 1, validation_steps: 1, epochs: 6, lr: 0.02, method: n-fgsm, eps: 0.1, noise: 1}
seed: 0
cost: about 6 s on one core
on_first_use: true
