"""The tables that grow with the number of pods, packed into in-memory SQLite.

A Python object costs about a hundred bytes a field; a row costs little more than its content.
Records come back whole. Digests are used only to find candidates, which are then compared by
name, so a collision costs a lookup and never changes an answer.
"""
