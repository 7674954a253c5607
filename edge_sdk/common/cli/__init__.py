"""What both programs' commands share."""
