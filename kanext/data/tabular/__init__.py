"""CSV tables: the reader, feature encoder and splitter of `kanext run` and `kanext compare`."""
