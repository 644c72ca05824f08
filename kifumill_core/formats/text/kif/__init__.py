"""KIF and KI2 game records."""
