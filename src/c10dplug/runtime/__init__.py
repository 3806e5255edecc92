"""One group: the way of an operation from its issue to its end. See docs/reference/internals.md."""
