"""The communicator, behind its proxies."""
