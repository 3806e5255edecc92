"""A communicator that is made of two others: one within each host, and one between hosts."""
