"""Each image's smallest adversarial perturbation."""
