"""One group: validation, staging, ordering, works, coalescing and failure."""
