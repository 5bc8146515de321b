"""The token loop: the batch's metadata, sampling, and the replay of recorded steps."""
