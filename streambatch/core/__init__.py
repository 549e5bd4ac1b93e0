"""What every layer shares: columns, the schema, checks on arguments, errors and memory."""
