"""Runs requests on a model. Start at `scheduler`."""
