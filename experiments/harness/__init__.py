"""One way to measure any work with any library. The peers' environments import parts of it, without hemm_torch."""
