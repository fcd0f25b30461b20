"""Variants of the fixture models' settings, and what transformers and llama.cpp make of each."""
