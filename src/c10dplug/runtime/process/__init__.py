"""All global state: signals, helper threads and exit."""
