"""The HTML report: one file without scripts, for people who do not run the fleet."""
