"""Spectra, frequency bands, detection and Grad-CAM."""
