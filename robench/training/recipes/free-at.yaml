# Free adversarial training (Shafahi et al.). An epoch makes `replays` updates on each batch, so few are needed.
base: pgd-at
method: free
epochs: 25
replays: 8
