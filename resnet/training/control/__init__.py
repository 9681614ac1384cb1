"""What the loop calls between steps, to agree, save, validate and stop."""
