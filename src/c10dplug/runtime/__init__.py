"""One group: the way of an operation from its issue to its end. docs/development.md tells it step by step."""
