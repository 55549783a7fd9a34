"""The code before and after a network, shared by training and `gatework.serving`. It imports only NumPy."""
