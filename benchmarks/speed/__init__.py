"""Fits the token budget to published runs, and tests it on hardware left out of the fit."""
