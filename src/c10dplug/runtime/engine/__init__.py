"""The operations in flight, and the threads or streams that run them."""
