"""RobustBench's models, `robustbench:NAME`, in robench's own architectures."""
