"""Errors, files, schemas, threads, progress and plugin discovery."""
