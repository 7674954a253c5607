"""The checks that stand between a method's result and the fleet."""
