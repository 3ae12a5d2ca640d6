"""Builders of models and data that several test modules share."""
