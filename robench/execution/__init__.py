"""Where chunks run (this process, one process per GPU, or Ray), and resuming."""
