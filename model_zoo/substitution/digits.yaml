format: 1
name: substitution
architecture: substitution
dataset: digits
size: [32, 32]
channels: 3
classes: 10
recipe: {base: digits}
seed: 0
cost: about 5 s on one core with bfloat16
on_first_use: true
