"""Game records as text: CSA, KIF, KI2, JKF and USI lines."""
