"""The release, for the layers that cannot import the whole package."""

__version__ = "0.2.0"
