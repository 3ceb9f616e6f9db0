"""Rows that were computed once, kept in two files that processes share."""
