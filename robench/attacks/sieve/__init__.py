"""Sieve, the default attack. `attack.py` runs its stages in this order:

1. `rounds.py`: a few untargeted steps, then rounds of targeted margin descent, each longer and on fewer candidates.
   A candidate is an image and one wrong class. Its gap is the label's lead over that class.
2. `recheck.py`: a random sample of the survivors meets two attacks that do not rely on that pruning, one from the
   decision boundary (`boundary.py`, as FMN) and one without gradients (`random_search.py`, as Square or Sparse-RS).
3. `escalation.py`: if the recheck breaks a pruned image, or gradients are masked, every survivor gets all of these
   attacks, and stage 2 runs again.

Stages 1 and 3 run once per surrogate (BPDA, inner logits). A random model gets shorter rounds with EOT, and no recheck.
"""
