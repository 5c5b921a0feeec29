"""One folder for each family of encoders, and the table that lists them."""
