"""Scaled and masked softmax over the last dimension, and its gradient."""
