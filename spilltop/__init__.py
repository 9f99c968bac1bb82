"""Says why a local LLM server is slow. These modules are internal: the commands are the API."""

__version__ = "0.1.0"
