"""PTX as a frozen syntax tree: its nodes, printer, parser and checks, and the records that go with its text."""
