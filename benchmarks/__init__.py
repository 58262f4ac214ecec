"""The benchmark suite. Run it with `make bench`, on an idle machine."""
