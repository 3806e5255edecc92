"""The processes that run the cases, and how the driver starts them and talks to them."""
