"""Find plugins, load them and check them against the specification."""
