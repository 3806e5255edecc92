"""Run every torch release that the project names, and keep what came of it."""
