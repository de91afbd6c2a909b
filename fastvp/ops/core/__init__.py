"""What every op shares: dispatch, the first-use check, tuning, registration and argument checks."""
