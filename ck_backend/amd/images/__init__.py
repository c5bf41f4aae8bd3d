"""Builds the images of the ck-v2 and ck-v3 backends for an AMD GPU."""
