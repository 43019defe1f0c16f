"""One module per command: each takes the command's options and returns its records."""
