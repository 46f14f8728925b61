"""Data sets, from their files to the one form that training takes."""
