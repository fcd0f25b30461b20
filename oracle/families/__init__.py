"""Families with layers of several kinds, one to a module. None imports torch, which benchmark files do not need."""
