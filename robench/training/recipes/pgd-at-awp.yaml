# PGD adversarial training with adversarial weight perturbation (Wu et al.).
base: pgd-at
awp: 0.01
