"""Retro."""
