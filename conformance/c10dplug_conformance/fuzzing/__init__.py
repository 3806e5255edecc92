"""Random programs: drawing one, writing it as a script, and shrinking one that fails."""
