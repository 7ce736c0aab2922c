"""`make bench`. docs/dev/performance.md gives the method and the figures."""
