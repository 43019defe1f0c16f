format: 1
name: preact-resnet18
architecture: preact-resnet18
dataset: digits
size: [32, 32]
channels: 3
classes: 10
recipe: {base: digits, epochs: 2, batch_size: 32}
seed: 0
cost: about 25 s on one core with bfloat16
on_first_use: true
