"""Run the model in service over flows, files and growing logs."""
