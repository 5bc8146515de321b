"""A model's files, in a folder or on the Hugging Face Hub. Loading and saving both build on them."""

from .model_files import ModelFiles

__all__ = ["ModelFiles"]
