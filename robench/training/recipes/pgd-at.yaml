# PGD adversarial training (Madry et al.), with the settings of Rice et al. For SVHN they use step_size: 1/255.
method: pgd
epochs: 200
batch_size: 128
optimizer: sgd
lr: 0.1
momentum: 0.9
weight_decay: 0.0005
schedule: step
milestones: [0.5, 0.75] # the learning rate falls tenfold after these fractions of the run
eps: 8/255
steps: 10 # each of eps/4
adapt: true # to a short run
