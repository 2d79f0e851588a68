"""The command line and the wiring between the other packages."""
