"""The one pipeline: a model, its images and a threat model in, per-image results out."""
