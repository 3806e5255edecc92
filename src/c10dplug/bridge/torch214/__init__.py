"""torch 2.14 and later, where Python can subclass Backend."""
