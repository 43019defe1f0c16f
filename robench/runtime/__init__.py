"""Device, precision, batching and random state."""
