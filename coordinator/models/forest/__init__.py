"""A ridge head over a small forest's leaves, solved from sums of counts."""
