# TRADES (Zhang et al.), with the schedule and the beta of the FSR paper. The original beta is 6.
method: trades
trades_beta: 4
epochs: 120
batch_size: 128
optimizer: sgd
lr: 0.1
momentum: 0.9
weight_decay: 0.0002
schedule: step
milestones: [0.625, 0.75, 0.8333] # epochs 75, 90 and 100 of 120
eps: 8/255
steps: 10 # each of eps/4
adapt: true # to a short run
