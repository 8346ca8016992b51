"""The product of up to 16 rows by a large matrix, which takes as long as reading that matrix once."""
