"""What a receipt states, the signatures and the log that back it, and its verification."""
