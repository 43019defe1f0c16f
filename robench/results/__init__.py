"""Records, statistics and gates."""
