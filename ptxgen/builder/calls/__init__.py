"""A builder method for each instruction of the table."""
