"""From a kernel and a domain to a `Spectrum`, a file per method."""
