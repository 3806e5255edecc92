"""Groups whose members change, and groups that are in none of torch's tables."""
