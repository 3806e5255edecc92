"""The specification. Every ``@clause`` in a module of this package is part of the suite."""
