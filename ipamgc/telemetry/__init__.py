"""Logs, metrics and profiles."""
