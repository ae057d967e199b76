"""What setup.py and launch/setup.sh need to build fp8comm._C. It is not installed."""
