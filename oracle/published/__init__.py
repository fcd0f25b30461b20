"""Tiny random models, as transformers saves them and as llama.cpp's converter converts them."""
