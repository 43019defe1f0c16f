"""The common corruptions of Hendrycks and Dietterich (ICLR 2019): generating them, and reading the official sets."""
