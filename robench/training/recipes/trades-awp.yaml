# TRADES with adversarial weight perturbation (Wu et al.).
base: pgd-at
method: trades
trades_beta: 6
awp: 0.005
awp_start: 0.05 # after 10 epochs of 200
