"""Writers of the native formats."""
