"""What clauses are written with: the rank, the operations, the oracle, guarded buffers and the ways of waiting."""
