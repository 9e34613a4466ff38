"""The operations. Each validates its arguments, then hands one call to a back end."""
