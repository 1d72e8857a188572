"""Check HDF5 input before the library sees it, and write HDF5 output quickly and safely."""
