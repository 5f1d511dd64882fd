"""What a recording is made of: calls of ATen's operators, on values that have not been computed."""
