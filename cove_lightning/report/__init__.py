"""What an evaluation found, as data that saves, loads and shows itself."""
