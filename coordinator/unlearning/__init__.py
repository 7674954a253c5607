"""The unlearning methods. `method` says what one is, and `registry` lists them."""
