"""Drafters that are published in a file of their own, each made and run by its publisher's library."""
