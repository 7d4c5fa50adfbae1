"""What the operators and every layer above them share. None of it is public."""
