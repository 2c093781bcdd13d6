"""`--mode report`: one HTML page of a potential's errors and physical checks."""
