"""What the operator is told: the reports, what needs attention, the HTML report and metrics."""
