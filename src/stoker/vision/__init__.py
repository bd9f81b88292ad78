"""Turns an image file into the tokens and embeddings that a decoder reads in its place."""
