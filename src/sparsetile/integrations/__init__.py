"""Opt-in connections to other libraries. Importing one changes nothing."""
