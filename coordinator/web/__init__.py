"""The HTML report, one file for people who do not run the fleet, and the parts that it shares."""
