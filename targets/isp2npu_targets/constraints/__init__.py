"""Checking graphs against a target profile."""
