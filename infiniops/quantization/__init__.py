"""Quantizing weights and whole models."""
