"""The full-strength attacks, whose examples are to be transferred or studied, and the gradients that they follow."""
