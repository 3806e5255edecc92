"""From torch's calls to operations. The only code that knows torch's version."""
