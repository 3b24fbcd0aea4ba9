"""What someone on call asks of a broker."""
