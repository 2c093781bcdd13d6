"""Running a config, with no command line."""
