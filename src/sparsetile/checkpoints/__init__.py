"""Folders of safetensors files that hold 2:4 models. Nothing here unpickles or runs what it reads."""
