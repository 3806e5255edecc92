"""What every generation of torch shares: the calls, their works, and most of a backend's surface."""
